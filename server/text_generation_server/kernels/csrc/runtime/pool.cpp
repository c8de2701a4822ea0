#include "pool.h"

namespace tgs {

// A waiting thread keeps its core for long enough to bridge the end of a phase. Then it offers the core
// to others, but stays awake for long enough to bridge the gap between two runs: in a virtual machine,
// a core that has gone idle can take half a millisecond to wake.
constexpr std::chrono::microseconds SPIN{100}, STAY_AWAKE{5000};

Pool::Pool(int threads) : threads_(threads) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
}

Pool::~Pool() {
  stopping_ = true;
  wake();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(const std::vector<Phase>& phases, Clock::time_point* ends) {
  std::lock_guard<std::mutex> turn(turn_);
  // Waiting here, not at the end of the last run, lets a descheduled worker leave in its own time.
  wait_until([this] { return inside_ == 0; });

  const size_t stride = threads_ + 1;
  if (counters_.size() < phases.size() * stride) counters_ = std::vector<Counter>(phases.size() * stride);
  phases_ = phases.data();
  tasks_.clear();
  for (const Phase& phase : phases) {
    Counter* counters = &counters_[tasks_.size() * stride];
    for (int share = 0; share < threads_; ++share)
      counters[share].value.store(long(phase.tasks) * share / threads_, std::memory_order_relaxed);
    counters[threads_].value.store(0, std::memory_order_relaxed);
    tasks_.push_back(phase.tasks);
  }

  open_ = ++runs_;
  if (phases.size() > 1 || (!phases.empty() && phases[0].tasks > 1)) wake();
  work(0, ends);
  open_ = 0;
}

void Pool::serve(int thread) {
  unsigned long last = 0;
  while (true) {
    unsigned long run = 0;
    wait_until([&] {
      run = open_;
      return stopping_ || (run != 0 && run != last);
    });
    if (stopping_) return;
    ++inside_;
    if (open_ == run) work(thread);
    last = run;
    --inside_;
    wake();
  }
}

void Pool::work(int thread, Clock::time_point* ends) {
  for (size_t phase = 0; phase < tasks_.size(); ++phase) {
    std::atomic<int>& done = counters_[phase * (threads_ + 1) + threads_].value;
    const int tasks = tasks_[phase], mine = drain(phase, thread);
    if (mine && (done += mine) == tasks) wake();
    wait_until([&] { return done == tasks; });
    if (ends) ends[phase] = Clock::now();
  }
}

// Runs the thread's own share in order, which keeps its reads of the weights sequential, and then
// helps with the other shares.
int Pool::drain(int phase, int thread) {
  int ran = 0;
  for (int i = 0; i < threads_; ++i) {
    const int share = (thread + i) % threads_;
    const int end = long(tasks_[phase]) * (share + 1) / threads_;
    std::atomic<int>& next = counters_[size_t(phase) * (threads_ + 1) + share].value;
    while (next.load(std::memory_order_relaxed) < end) {
      const int task = next.fetch_add(1, std::memory_order_relaxed);
      if (task >= end) break;
      phases_[phase].run(task);
      ++ran;
    }
  }
  return ran;
}

template <class Ready>
void Pool::wait_until(Ready ready) {
  if (ready()) return;
  const auto start = Clock::now();
  do {
    for (int i = 0; i < 32; ++i) {
      cpu_relax();
      if (ready()) return;
    }
  } while (Clock::now() < start + SPIN);
  do {
    std::this_thread::yield();
    if (ready()) return;
  } while (Clock::now() < start + STAY_AWAKE);

  std::unique_lock<std::mutex> lock(sleep_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void Pool::wake() {
  if (sleepers_ == 0) return;
  { std::lock_guard<std::mutex> lock(sleep_); }  // a sleeper is now either asleep or yet to check
  changed_.notify_all();
}

}  // namespace tgs
