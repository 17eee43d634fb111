// Names a memfd so that other processes can open it, from any network namespace, for as long as
// its owner keeps it open.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace emulator {

struct SharedFile {
  pid_t process = 0;
  int descriptor = -1;
  ino_t inode = 0;  // tells it from a later file with that descriptor

  static SharedFile of(int descriptor) {
    struct stat status{};
    fstat(descriptor, &status);
    return {getpid(), descriptor, status.st_ino};
  }

  bool is_ours() const { return process == getpid(); }

  // A new descriptor, or -1 if the file is gone.
  int open() const {
    const std::string path = meshccl::concat("/proc/", process, "/fd/", descriptor);
    struct stat status{};
    if (stat(path.c_str(), &status) != 0 || status.st_ino != inode) return -1;
    return ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  }
};

}  // namespace emulator
