// An instruction set together with the threads that run it.
#pragma once

#include <string>

#include "ops.h"
#include "pool.h"

namespace tgs {

// Those that this processor can run, fastest first.
std::vector<const Isa*> available_isas();

struct Runtime {
  Runtime(const std::string& isa_name, int threads);

  const Isa& isa;
  Pool pool;
};

}  // namespace tgs
