// Which experts the tokens of a step go to, in the layer that is being run.
#pragma once

#include <atomic>

#include "../ops.h"

namespace tgs {

// Each choice has a slot, which is a row of the experts' buffers. An expert's slots are consecutive.
struct Routing {
  struct Run {
    int expert, first_slot, slots;
    long work_before, work;  // for a column, in rows
  };

  void choose(const Router& op, int row);
  void assign_slots(int experts, int rows);
  // Calls `multiply(run, first group, end group)` for one of `tasks` equal shares of the work.
  template <class Multiply>
  void share_out(int task, int tasks, int groups, const Multiply& multiply) const;

  int chosen = 0;               // experts for each token
  std::vector<Choice> choices;  // [row][chosen], the best first
  std::vector<int> rows;        // of each slot
  std::vector<Run> runs;        // of the experts in use
  std::atomic<int> routed{0};   // rows that have made their choices
};

template <class Multiply>
void Routing::share_out(int task, int tasks, int groups, const Multiply& multiply) const {
  const long whole = (runs.back().work_before + runs.back().work) * groups;
  const long from = whole * task / tasks, to = whole * (task + 1) / tasks;
  auto run = std::partition_point(runs.begin(), runs.end(),
                                  [&](const Run& each) { return (each.work_before + each.work) * groups <= from; });
  for (; run != runs.end() && run->work_before * groups < to; ++run) {
    const auto group_at = [&](long work) { return int(std::clamp<long>((work - run->work_before * groups) / run->work, 0, groups)); };
    if (const int first = group_at(from), end = group_at(to); first < end) multiply(*run, first, end);
  }
}

}  // namespace tgs
