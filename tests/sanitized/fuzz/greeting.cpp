// The first thing said on a connection, with and without the token.
#include "host/greeting.h"

#include <cstring>

#include "host/socket.h"
#include "sanitized/expect.h"
#include "sanitized/fuzz/targets.h"
#include "sanitized/fuzz/wire.h"

namespace meshccl {
namespace {

Bytes damaged_greeting(Dice& dice, const Token& token) {
  Greeting greeting{
      .token = token,
      .rank = TwoRanks::kPeer,
      .purpose = static_cast<Purpose>(dice.below(static_cast<int>(Purpose::plea) + 2)),
      .service = static_cast<Service>(dice.below(kServiceCount + 1)),
      .call_number = static_cast<uint64_t>(dice.below(3))};
  greeting.set_text("a cause; and its cure");
  if (dice.one_in(4)) greeting.letters.fill(';');  // with no end
  Bytes bytes = as_plain_bytes(greeting);
  const auto fields = std::span(bytes).first(offsetof(Greeting, letters));
  for (int harms = dice.below(4); harms > 0; --harms) scribble(dice, fields);
  if (dice.one_in(8)) bytes.resize(1 + dice.below(2 * sizeof greeting));
  return bytes;
}

// A greeting can do no more than fail the group, and only with the token.
Refusal greet(TwoRanks& ranks, const Bytes& greeting) {
  Job made{.call = {}, .signature = {.digest = 1}};
  ranks.own().history().admit({&made, 1});
  const Contact& contact = ranks.own_contact();

  Dialling call(contact.address);
  expect(call.await(Clock::now() + TwoRanks::kTimeout) == 0, "nobody listens");
  expect(send_with_descriptor(call.socket(), greeting), "a socket is full");
  ranks.await_earlier_visitors();
  call.socket() = {};  // which to a lifeline is a death
  ranks.await_earlier_visitors();
  ranks.await_earlier_visitors();  // as lifelines are heard after visitors
  const int dead = ranks.own().dead_rank().value_or(0);
  expect(dead < ranks.own().ranks(), "rank ", dead, " is thought dead, but there is none");

  const bool has_token = greeting.size() >= sizeof(Greeting) &&
                         std::memcmp(greeting.data(), &contact.token, sizeof(Token)) == 0;
  Refusal refusal = failure_of([&] { ranks.own().throw_if_failed(); });
  for (int service = 0; service < kServiceCount && !has_token; ++service) {
    expect(refusal.empty() && ranks.own().callers(static_cast<Service>(service)).empty(),
           "a stranger was heard");
  }
  return refusal;
}

Refusal tie_lifeline_of_no_rank() {
  TwoRanks ranks;
  const Greeting greeting{ranks.own_contact().token, 9, Purpose::lifeline};
  return greet(ranks, as_plain_bytes(greeting));
}

}  // namespace

Refusal fuzz_greeting(Dice& dice) {
  TwoRanks ranks;
  return greet(ranks, damaged_greeting(dice, ranks.own_contact().token));
}

Findings greeting_findings() {
  return {{"lifeline_of_no_rank", tie_lifeline_of_no_rank}};
}

}  // namespace meshccl
