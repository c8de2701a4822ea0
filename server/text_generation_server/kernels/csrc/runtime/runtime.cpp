#include "runtime.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tgs {

#if defined(EMULATE_AVX512)
std::vector<const Isa*> available_isas() { return {&AVX512_BF16, &AVX512}; }

#elif defined(__x86_64__)
std::vector<const Isa*> available_isas() {
  // The built-in also asks whether the system saves the registers, but not every compiler's knows the later features.
  struct {
    unsigned eax, ebx, ecx, edx;
  } basic{}, extended{}, later{};
  __get_cpuid(1, &basic.eax, &basic.ebx, &basic.ecx, &basic.edx);
  __get_cpuid_count(7, 0, &extended.eax, &extended.ebx, &extended.ecx, &extended.edx);
  if (extended.eax >= 1) __get_cpuid_count(7, 1, &later.eax, &later.ebx, &later.ecx, &later.edx);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && basic.ecx & bit_F16C;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");

  std::vector<const Isa*> isas;
#ifdef BUILD_AVX512_BF16
  if (avx512 && extended.ecx & bit_AVX512VNNI && later.eax & bit_AVX512BF16) isas.push_back(&AVX512_BF16);
#endif
#ifdef BUILD_AVX512
  if (avx512 && extended.ecx & bit_AVX512VNNI) isas.push_back(&AVX512);
#endif
  if (avx512) isas.push_back(&AVX512BW);
#ifdef BUILD_AVX_VNNI
  if (avx2 && later.eax & 1 << 4) isas.push_back(&AVX_VNNI);  // AVX-VNNI's bit
#endif
  if (avx2) isas.push_back(&AVX2);
  isas.push_back(&PORTABLE);
  return isas;
}

#else
std::vector<const Isa*> available_isas() {
#if defined(BUILD_NEON_DOT) && defined(__ARM_FEATURE_DOTPROD)
  return {&NEON_DOT, &PORTABLE};
#elif defined(BUILD_NEON_DOT)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return {&NEON_DOT, &PORTABLE};
#endif
  return {&PORTABLE};
}
#endif

static const Isa& find_isa(const std::string& name) {
  for (const Isa* isa : available_isas())
    if (name == isa->name) return *isa;
  throw std::invalid_argument("this processor can't run the " + name + " kernels");
}

Runtime::Runtime(const std::string& isa_name, int threads) : isa(find_isa(isa_name)), pool(std::max(threads, 1)) {}

static double seconds_on_all_threads(Pool& pool, std::function<void(int)> run) {
  const auto start = Clock::now();
  pool.run({{pool.threads(), run}});
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double Runtime::read_speed(const char* memory, size_t bytes) {
  const size_t share = bytes / pool.threads();
  return bytes / seconds_on_all_threads(pool, [&](int i) { isa.read_all(memory + i * share, share); });
}

double Runtime::multiply_speed() {
  std::atomic<double> each;
  const double seconds = seconds_on_all_threads(pool, [&](int) { each = isa.multiply_idly(300000); });
  return each * pool.threads() / seconds;
}

float* scratch(size_t floats) {
  thread_local std::vector<CacheLine> lines;
  if (lines.size() * 16 < floats) lines.resize(floats / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace tgs
