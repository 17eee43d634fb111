// A thread that accepts connections and reads their greetings, whatever the rank is doing.
#pragma once

#include <functional>
#include <list>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "host/descriptor.h"
#include "host/greeting.h"

namespace meshccl {

struct Visitor {
  Greeting greeting;
  Descriptor socket;
  Descriptor memory;  // of a shared-memory channel
};

class Reception {
 public:
  struct Handlers {
    std::function<void(Visitor)> on_visitor;  // only for those who know the token
    std::function<void(int rank)> on_death;   // its lifeline closed without a last word
    std::function<void(const std::string&)> on_error;
  };

  Reception(std::vector<Descriptor> listeners, Token token, Handlers handlers);
  Reception(const Reception&) = delete;
  Reception& operator=(const Reception&) = delete;
  ~Reception();

 private:
  struct Caller {
    Descriptor socket;
    Clock::time_point deadline;
    IncomingGreeting incoming{};
  };

  void serve();
  bool sleep();  // false when it is time to stop
  void admit(const Descriptor& listener);
  bool hear(Caller& stranger);  // false while its greeting may still come
  void hear_lifeline();

  std::vector<Descriptor> listeners_;
  Token token_;
  Handlers handlers_;
  std::list<Caller> strangers_;  // oldest first
  Caller lifeline_;
  int lifeline_rank_ = 0;
  Doorbell stop_;
  std::thread thread_;
};

}  // namespace meshccl
