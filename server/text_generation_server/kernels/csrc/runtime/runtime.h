// An instruction set together with the threads that run it.
#pragma once

#include <string>

#include "../isa/sets.h"
#include "pool.h"

namespace tgs {

// Those that this processor can run, fastest first.
std::vector<const Isa*> available_isas();

struct alignas(64) CacheLine {
  char bytes[64];
};

struct Runtime {
  Runtime(const std::string& isa_name, int threads);

  // What all threads reach together, in bytes and in arithmetic operations a second.
  double read_speed(const char* memory, size_t bytes);
  double multiply_speed();

  const Isa& isa;
  Pool pool;
};

}  // namespace tgs
