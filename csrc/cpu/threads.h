// Threads that live for one call, so the engine is safe to fork and to call concurrently.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "cpu/engine.h"
#include "cpu/simd.h"

namespace gwk::GWK_ISA {

// Waits are a few microseconds, less than sleeping costs, unless the cores are oversubscribed.
template <class Done>
void spin_until(Done done) {
  constexpr int kSpinsBeforeYield = 200;
  for (int spins = 0; !done(); ++spins) {
    spins < kSpinsBeforeYield ? spin_pause() : std::this_thread::yield();
  }
}

// A thread's place among those that share one waveform.
class Team {
 public:
  struct alignas(kAlignment) Arrivals {
    std::atomic<int64_t> count{0};
  };

  Team() = default;
  Team(int rank, int size, Arrivals& arrivals) : rank(rank), size(size), arrivals_(&arrivals) {}

  void barrier() {
    if (size == 1) return;
    expected_ += size;
    ++arrivals_->count;
    spin_until([&] { return arrivals_->count.load() >= expected_; });
  }

  int rank = 0, size = 1;

 private:
  Arrivals* arrivals_ = nullptr;
  int64_t expected_ = 0;
};

// work(0), ..., work(count - 1), side by side. If a thread cannot be made, none of them runs.
template <class Work>
void run_threads(int count, Work work) {
  enum State { kWait, kRun, kCancel };
  std::atomic<State> state{kWait};
  std::vector<std::thread> threads;
  const auto join = [&] {
    for (std::thread& thread : threads) thread.join();
  };
  try {
    for (int index = 1; index < count; ++index) {
      threads.emplace_back([&, index] {
        spin_until([&] { return state != kWait; });
        if (state == kRun) work(index);
      });
    }
  } catch (...) {
    state = kCancel;
    join();
    throw;
  }
  state = kRun;
  work(0);
  join();
}

}  // namespace gwk::GWK_ISA
