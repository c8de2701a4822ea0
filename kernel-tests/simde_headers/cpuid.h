// A processor that has every feature.
#pragma once
#include_next <cpuid.h>

#define __builtin_cpu_supports(feature) true
#define __get_cpuid(leaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) __get_cpuid(leaf, a, b, c, d)
