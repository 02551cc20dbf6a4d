// Prints one core's multiply-adds per second in int16 and in float32, with everything in registers.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "cpu/simd.h"

using namespace gwk::GWK_ISA;

template <class V>
double peak(int per_instruction) {
  constexpr int kSums = kRegisters * 3 / 4, kRepeats = 1 << 20, kRounds = 30;
  double fastest = kInfinity;
  for (int round = 0; round < kRounds; ++round) {
    V sums[kSums] = {}, a = {}, b = {};
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kRepeats; ++i) {
      unroll<kSums>([&](auto s) GWK_LAMBDA {
        asm volatile("" : "+v"(a), "+v"(b), "+v"(sums[s]));  // nothing may be hoisted or dropped
        sums[s] = multiply_add(a, b, sums[s]);
      });
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    fastest = std::min(fastest, time.count());
  }
  return double{kRepeats} * kSums * per_instruction / fastest;
}

int main() { std::printf("%g %g\n", peak<Ints>(2 * kLanes), peak<Floats>(kLanes)); }
