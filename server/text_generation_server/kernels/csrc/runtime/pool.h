// A thread pool for work that comes as phases: the tasks of a phase are independent, and a phase
// starts when every task before it is done.
//
// The router and the clients share our cores, so any thread may be descheduled at any time. Nobody
// therefore waits for a thread, only for a task that has been started.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tgs {

using Clock = std::chrono::steady_clock;

struct Phase {
  int tasks;
  std::function<void(int task)> run;
};

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class Pool {
 public:
  // The caller of run() counts as one of the threads.
  explicit Pool(int threads);
  ~Pool();

  // Returns when the last phase is done. Concurrent callers take turns. `ends`, if given, gets
  // the time at which the caller saw each phase end.
  void run(const std::vector<Phase>& phases, Clock::time_point* ends = nullptr);

  int threads() const { return threads_; }

 private:
  struct alignas(64) Counter {
    std::atomic<int> value{0};
  };

  void serve(int thread);
  void work(int thread, Clock::time_point* ends = nullptr);
  int drain(int phase, int thread);
  template <class Ready>
  void wait_until(Ready ready);
  void wake();

  const int threads_;
  std::vector<std::thread> workers_;
  std::mutex turn_;

  // The current run. It changes only while `open_` is 0 and no worker is `inside_`.
  const Phase* phases_ = nullptr;
  std::vector<int> tasks_;
  std::vector<Counter> counters_;  // per phase: the next task of each thread's share, then tasks done
  unsigned long runs_ = 0;

  alignas(64) std::atomic<unsigned long> open_{0};  // the number of the run that workers may join
  std::atomic<int> inside_{0};
  std::atomic<bool> stopping_{false};

  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex sleep_;
  std::condition_variable changed_;
};

}  // namespace tgs
