// Mixtures of experts: tokens are sorted by expert, and each expert in use is a linear layer over its own.
#include "program.h"

namespace tgs {

constexpr int READING_ROWS = 4;  // reading an expert's weights takes about as long as multiplying this many rows

// Of equal scores the first wins. NaN displaces nothing, so the choices are always distinct experts.
void Routing::choose(const Router& op, int row) {
  const float* logits = op.logits.row<float>(row);
  const auto sigmoid = [&](int expert) { return 1 / (1 + std::exp(-logits[expert])); };
  Choice* const best = &choices[size_t(row) * op.chosen];
  for (int expert = 0; expert < op.experts; ++expert) {
    const float score = (op.sigmoid ? sigmoid(expert) : logits[expert]) + (op.bias ? op.bias[expert] : 0);
    int place = std::min(expert, op.chosen);
    for (; place && score > best[place - 1].weight; --place)
      if (place < op.chosen) best[place] = best[place - 1];
    if (place < op.chosen) best[place] = {expert, 0, score};
  }

  const float largest = logits[best[0].expert];
  const auto share = [&](int expert) { return op.sigmoid ? sigmoid(expert) : std::exp(logits[expert] - largest); };
  float sum = op.sigmoid ? 1e-6f : 0;
  for (int k = 0; k < op.chosen; ++k) sum += best[k].weight = share(best[k].expert);
  if (!op.normalized) {
    sum = op.sigmoid;
    for (int expert = 0; !op.sigmoid && expert < op.experts; ++expert) sum += share(expert);
  }
  for (int k = 0; k < op.chosen; ++k) best[k].weight *= op.scales[best[k].expert] / sum;
}

void Routing::assign_slots(int experts, int row_count) {
  int* const next = reinterpret_cast<int*>(scratch(experts));
  std::fill_n(next, experts, 0);
  for (int i = 0; i < row_count * chosen; ++i) ++next[choices[i].expert];
  runs.clear();
  for (int expert = 0, slot = 0; expert < experts; ++expert) {
    const int slots = std::exchange(next[expert], slot);
    if (slots) runs.push_back({expert, slot, slots, slot + long(runs.size()) * READING_ROWS, slots + READING_ROWS});
    slot += slots;
  }
  for (int i = 0; i < row_count * chosen; ++i) rows[choices[i].slot = next[choices[i].expert]++] = i / chosen;
}

void Program::route(const Router& op, int most_tokens) {
  const size_t slots = std::max(routing_.rows.size(), size_t(most_tokens) * op.chosen);
  routing_.choices.resize(slots), routing_.rows.resize(slots);
  add_for_each_row("route", [this, op, view = view_](int row) {
    routing_.choose(op, row);
    if (++routing_.routed < int(view->tokens.size())) return;
    routing_.chosen = op.chosen;  // the last row sorts all, which spares a phase
    routing_.assign_slots(op.experts, routing_.routed.exchange(0));
  });
}

static bool round_alike(const Matrix& a, const Matrix& b) {
  return a.storage == b.storage && a.inputs == b.inputs && a.skip == b.skip && a.order == b.order;
}

static Rows from_row(Rows rows, int first) { return {rows.row<char>(first), rows.stride}; }

void Program::linear_by_expert(std::vector<Linear> experts, bool reads_tokens, int most_tokens) {
  Linear common = experts[0];  // has the tokens' inputs, rounded once for all experts that take them so
  if (reads_tokens) common.rounded = rounded_inputs(common.weights, most_tokens);
  if (common.rounded.data) prepare_inputs(common, {}, 0);
  const int groups = common.weights.panels * isa().panel_columns / isa().group_columns;
  const auto count_tasks = [this, view = view_] {
    const int rows = view->tokens.size();
    return rows ? runtime_.pool.threads() * std::min(4 + rows, 48) : 0;
  };

  const auto multiply = [=](const Routing::Run& run, int first_group, int end_group) {
    const Linear& expert = experts[run.expert];
    const bool rounds = expert.weights.storage != BFLOAT16;
    const bool copies = !rounds || (reads_tokens && round_alike(expert.weights, common.weights));
    const size_t row_bytes = input_bytes(expert.weights);
    const int blocks = ceil_div(run.slots, rows_in_block(row_bytes));
    for (int block = 0; block < blocks; ++block) {
      const int first = run.first_slot + run.slots * block / blocks, count = run.first_slot + run.slots * (block + 1) / blocks - first;
      thread_local std::vector<CacheLine> lines;
      lines.resize(std::max(lines.size(), count * row_bytes / sizeof(CacheLine) + 1));
      const Rows gathered{lines.data()->bytes, row_bytes};
      Linear op = expert;
      for (int i = 0; i < count; ++i) {
        const int row = reads_tokens ? routing_.rows[first + i] : first + i;
        op.input = from_row(expert.input, row), op.rounded = from_row(gathered, i);
        if (copies) std::memcpy(op.rounded.data, rounds ? common.rounded.row<char>(row) : op.input.data, row_bytes);
        else isa().round_inputs(op, 0);
      }
      op.input = op.rounded = gathered, op.output = from_row(expert.output, first);
      for (int group = first_group; group < end_group; ++group) isa().linear(op, group, 0, count);
    }
  };
  const size_t count = experts.size(), bytes = common.weights.column_bytes() * groups * isa().group_columns;
  add("experts", count_tasks, [=](int task) {
    if (!task) unread_bytes_ += (count - routing_.runs.size()) * bytes;
    routing_.share_out(task, count_tasks(), groups, multiply);
  });
}

void Program::mix(const Mix& op) {
  add_for_each_row("route", [this, op](int row) {
    isa().mix(op, &routing_.choices[size_t(row) * routing_.chosen], routing_.chosen, row);
  });
}

}  // namespace tgs
