// Runs every set of kernels that the processor has on seeded data, and prints the name of each that is right.
// It needs no Python, so an emulator can run it. With an argument, it only names the sets.
//
// Products, norms, attention, recurrences and sampling are held against plain arithmetic in double precision. The weights
// that blocks stand for are read back as embeddings, and their digest must be the same on every set.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "runtime/program.h"

using namespace tgs;

namespace {

// Two groups of columns, and inputs for more than one chunk of unpacked weights.
constexpr int COLUMNS = 128, WIDTH = 1280, ROWS = 23;

std::mt19937 random_bits;
int between(int least, int most) { return least + int(random_bits() % (most - least + 1)); }

void expect(bool holds, const Runtime& runtime, const std::string& what) {
  if (holds) return;
  std::printf("%s is wrong in %s\n", runtime.isa.name, what.c_str());
  std::exit(1);
}

uint16_t bfloat16(float exact) {
  uint32_t bits;
  std::memcpy(&bits, &exact, 4);
  return bits >> 16;
}

// Rows of float32 or bfloat16.
struct Table {
  Table(int rows, int width, int item_size = 4)
      : item_size(item_size), stride(round_up(width * item_size, 64)), lines(rows * stride / 64) {}
  operator Rows() { return {lines.data()->bytes, stride}; }

  void set(int row, int i, float value) {
    if (item_size == 4) Rows(*this).row<float>(row)[i] = value;
    else Rows(*this).row<uint16_t>(row)[i] = bfloat16(value);
  }
  double operator()(int row, int i) {
    float value = 0;
    std::memcpy(reinterpret_cast<char*>(&value) + 4 - item_size, Rows(*this).row<char>(row) + i * item_size, item_size);
    return value;
  }

  int item_size;
  size_t stride;
  std::vector<CacheLine> lines;
};

Step step_of(int rows) {
  Step step;
  step.tokens.resize(rows);
  std::iota(step.tokens.begin(), step.tokens.end(), 0);
  return step;
}

// A column of blocks is any bits at all, or extreme ones, that give weights of a moderate size.
void fill(Runtime& runtime, const Matrix& matrix, Table& weights) {
  Embed embed{matrix, 0, COLUMNS, WIDTH, weights};
  const Format& format = FORMATS[matrix.storage];
  for (int column = 0; column < COLUMNS; ++column) {
    std::vector<uint16_t> values(WIDTH);
    std::vector<uint8_t> bytes(matrix.column_bytes());
    std::vector<int> left(is_quantized(matrix.storage) ? matrix.blocks() : 0);
    std::iota(left.begin(), left.end(), 0);
    for (uint16_t& value : values) value = bfloat16(between(-127, 127) / 64.0f);
    if (left.empty()) runtime.isa.pack_column(matrix, column, values.data()), runtime.isa.embed(embed, column, column);
    while (!left.empty()) {
      for (int block : left)
        for (int i = 0; i < format.bytes; ++i)
          bytes[block * format.bytes + i] = column < 4 && between(0, 15) ? "\xff\x80\x7f"[column] : random_bits();
      // Four scales with float32's exponent would hardly ever all be moderate. These are their top bytes.
      if (matrix.storage == INT4_G128 || matrix.storage == INT4_G32)
        for (int block : left)
          for (int i : {67, 71, 72, 75})
            if (i < format.bytes) bytes[block * format.bytes + i] = (random_bits() & 0x81) | 0x3c;
      runtime.isa.pack_blocks(matrix, column, bytes.data());
      runtime.isa.embed(embed, column, column);
      const auto moderate = [&](int block) {
        for (int i = block * format.inputs; i < (block + 1) * format.inputs; ++i)
          if (const double size = std::abs(weights(column, i)); !(size < 1e20) || (size && size < 1e-20)) return false;
        return true;
      };
      left.erase(std::remove_if(left.begin(), left.end(), moderate), left.end());
    }
  }
}

// Returns the digest of the weights.
uint32_t check_linear(Runtime& runtime, Storage storage) {
  const std::string name = FORMATS[storage].name;
  Table packed(COLUMNS, column_bytes(WIDTH, storage) / 4 + 1), weights(COLUMNS, WIDTH);
  const Matrix matrix{Rows(packed).data, COLUMNS / runtime.isa.panel_columns, WIDTH, storage};
  fill(runtime, matrix, weights);

  // Rounding to 8 bits leaves these as they are.
  Table inputs(ROWS, WIDTH, runtime.isa.activation_size), outputs(ROWS, COLUMNS);
  for (int row = 0; row < ROWS; ++row)
    for (int i = 0, size = 0; i < WIDTH; ++i) {
      if (i % SPAN == 0) size = between(-2, 2);
      const int value = row == 0 ? 127 : row == 1 || i % SPAN == row ? -127 : between(-127, 127);
      inputs.set(row, i, std::ldexp(value, size));
    }
  Program program(runtime);
  program.linear({inputs, matrix, nullptr, outputs}, ROWS);
  program.run(step_of(ROWS));

  uint32_t digest = 0;
  for (int column = 0; column < COLUMNS; ++column) {
    for (int row = 0; row < ROWS; ++row) {
      double sum = 0, size = 0;
      for (int i = 0; i < WIDTH; ++i) {
        const double product = inputs(row, i) * weights(column, i);
        sum += product, size += std::abs(product);
      }
      expect(std::abs(outputs(row, column) - sum) <= (storage == INT16 ? 2e-4 : 1e-5) * size, runtime, name);
    }
    for (int i = 0; i < WIDTH; ++i) digest = digest * 31 + bfloat16(weights(column, i));
  }

  Table whole = outputs;
  for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16}) {
    std::fill(outputs.lines.begin(), outputs.lines.end(), CacheLine{});
    program.run(step_of(rows));
    expect(!std::memcmp(Rows(outputs).data, Rows(whole).data, rows * whole.stride), runtime, name + " for fewer rows");
  }
  return digest;
}

// Two adapters on a layer of zeros. All numbers are small integers, so the products are exact.
void check_lora(Runtime& runtime) {
  constexpr int INPUTS = 6, RANKS = 2 * LORA_STRIP, PAIRS = RANKS / 2;
  const int lanes = runtime.isa.lanes;
  const auto number = [](int adapter, int i, int j) { return float((adapter + 3 * i + i * j + j / 5) % 5 - 2); };
  const auto pair = [&](int adapter, int i, int j) {
    return bfloat16(number(adapter, i, 2 * j)) | uint32_t(bfloat16(number(adapter, i, 2 * j + 1))) << 16;
  };
  const std::vector<float> scales(RANKS, 2);
  std::vector<uint32_t> a[2], b[2];
  std::vector<Lora::Half> halves;
  Loras loras{{}, INPUTS / 2, {}};
  for (int half = 0; half < COLUMNS / lanes / 2; ++half) halves.push_back({half * PAIRS, 0, PAIRS});
  for (int n = 0; n < 2; ++n) {
    for (int i = 0; i < RANKS * INPUTS / 2; ++i)
      a[n].push_back(pair(n, i / (LORA_STRIP * INPUTS / 2) * LORA_STRIP + i % LORA_STRIP, i / LORA_STRIP % (INPUTS / 2)));
    for (int i = 0; i < COLUMNS * PAIRS; ++i) {
      const int half = i / (2 * lanes * PAIRS), vector = half / 2 * 4 + half % 2 + i / lanes % 2 * 2;
      b[n].push_back(pair(n, vector * lanes + i % lanes, i / (2 * lanes) % PAIRS));
    }
    loras.by_adapter.push_back({RANKS / LORA_STRIP, a[n].data(), scales.data(), b[n].data(), halves.data()});
  }
  Table zeros(COLUMNS, INPUTS), inputs(ROWS, INPUTS, runtime.isa.activation_size), outputs(ROWS, COLUMNS);
  Step step = step_of(ROWS);
  for (int row = 0; row < ROWS; ++row) {
    step.adapters.push_back(between(0, 2));
    for (int i = 0; i < INPUTS; ++i) inputs.set(row, i, between(-9, 9));
  }
  const Matrix matrix{Rows(zeros).data, COLUMNS / runtime.isa.panel_columns, INPUTS, runtime.isa.full_storage};
  Program program(runtime);
  program.linear({inputs, matrix, nullptr, outputs}, ROWS, loras);
  program.run(step);
  for (int row = 0; row < ROWS; ++row)
    for (int column = 0, n = step.adapters[row] - 1; column < COLUMNS; ++column) {
      double sum = 0;
      for (int rank = 0; n >= 0 && rank < RANKS; ++rank)
        for (int i = 0; i < INPUTS; ++i) sum += 2 * number(n, column, rank) * number(n, rank, i) * inputs(row, i);
      expect(outputs(row, column) == sum, runtime, "an adapter");
    }
}

// Each token takes two of three experts, which multiply their inputs by their own numbers.
void check_experts(Runtime& runtime) {
  constexpr int EXPERTS = 3;
  const Isa& isa = runtime.isa;
  Table packed(EXPERTS * COLUMNS, column_bytes(COLUMNS, isa.full_storage) / 4), logits(ROWS, EXPERTS);
  Table inputs(ROWS, COLUMNS, isa.activation_size), products(2 * ROWS, COLUMNS), outputs(ROWS, COLUMNS);
  std::vector<Linear> experts;
  for (int expert = 0; expert < EXPERTS; ++expert) {
    const Matrix matrix{Rows(packed).row<char>(expert * COLUMNS), COLUMNS / isa.panel_columns, COLUMNS, isa.full_storage};
    for (int column = 0; column < COLUMNS; ++column) {
      std::vector<uint16_t> weights(COLUMNS);
      weights[column] = bfloat16(expert);
      isa.pack_column(matrix, column, weights.data());
    }
    experts.push_back({inputs, matrix, nullptr, products});
  }
  for (int row = 0; row < ROWS; ++row) {
    logits.set(row, row % EXPERTS, -1);
    for (int i = 0; i < COLUMNS; ++i) inputs.set(row, i, between(-127, 127) / 64.0f);
  }
  const float scales[EXPERTS] = {1, 1, 1};
  Program program(runtime);
  program.route({logits, EXPERTS, 2, false, true, nullptr, scales}, ROWS);
  program.linear_by_expert(experts, true, ROWS);
  program.mix({products, COLUMNS, {}, {}, outputs});
  program.run(step_of(ROWS));
  for (int row = 0; row < ROWS; ++row)
    for (int i = 0; i < COLUMNS; ++i)
      expect(std::abs(outputs(row, i) - inputs(row, i) * (3 - row % EXPERTS) / 2) < 1e-3, runtime, "experts");
}

void check_norm(Runtime& runtime) {
  constexpr int N = 100;
  Table residual(1, N), output(1, N, runtime.isa.activation_size);
  const std::vector<float> weight(N, 3);
  double squares = 0;
  for (int i = 0; i < N; ++i) residual.set(0, i, between(-99, 99)), squares += residual(0, i) * residual(0, i);
  runtime.isa.add_norm({residual, false, {}, N, {weight.data(), 0, false}, output}, 0);
  for (int i = 0; i < N; ++i) {
    const double wanted = 3 * residual(0, i) / std::sqrt(squares / N);
    expect(std::abs(output(0, i) - wanted) <= 0.004 * std::abs(wanted), runtime, "a norm");
  }
}

// Of one head, over three blocks.
void check_attention(Runtime& runtime, bool int8_cache) {
  constexpr int DIM = 64, TOKENS = 40;
  const int32_t blocks[] = {2, 0, 1};
  Table qkv(TOKENS, 3 * DIM), angles(TOKENS, DIM), cache(3, 4 * DIM * BLOCK_TOKENS);
  Table output(TOKENS, DIM, runtime.isa.activation_size);
  for (int row = 0; row < TOKENS; ++row) {
    for (int i = 0; i < 3 * DIM; ++i) qkv.set(row, i, between(-127, 127) / 64.0f);
    for (int i = 0; i < DIM / 2; ++i) angles.set(row, i, 1);
  }
  Table given = qkv;
  Step step = step_of(TOKENS);
  for (int at = 0; at < TOKENS; at += BLOCK_TOKENS)
    step.pieces.push_back({at, at, std::min(BLOCK_TOKENS, TOKENS - at), blocks, blocks});
  step.siblings.assign(step.pieces.size(), {0, step.pieces.size()});
  Program program(runtime);
  program.attention({qkv, angles, DIM, DIM, {0, 1}, cache, output, 0.125f, int8_cache});
  program.run(step);
  for (int row = 0; row < TOKENS; ++row) {
    double total = 0, sums[DIM] = {};
    for (int seen = 0; seen <= row; ++seen) {
      double score = 0;
      for (int i = 0; i < DIM; ++i) score += given(row, i) * given(seen, DIM + i) / 8;
      total += std::exp(score);
      for (int i = 0; i < DIM; ++i) sums[i] += std::exp(score) * given(seen, 2 * DIM + i);
    }
    for (int i = 0; i < DIM; ++i) expect(std::abs(output(row, i) - sums[i] / total) < 0.05, runtime, "attention");
  }
}

// Two tokens as drafts, and then the rest after the first of them.
void run_with_drafts(Program& program, Table& inputs, int tokens) {
  const Table given = inputs;
  for (int accepted : {0, 1}) {
    const int count = accepted ? tokens - 1 : 2;
    std::copy(given.lines.begin() + accepted * given.stride / 64, given.lines.end(), inputs.lines.begin());
    Step step = step_of(count);
    step.sequences.push_back({0, count, accepted, {}, {}, 0, 0, {}, accepted, accepted ? 0 : 2});
    program.run(step);
  }
  inputs.lines = given.lines;
}

void check_convolution(Runtime& runtime) {
  constexpr int N = 21, TAPS = 3, TOKENS = 6, STATE = Convolution::part_words(TAPS);
  Table inputs(TOKENS, 3 * N), slot(1, STATE + 4 * N), output(TOKENS, N, runtime.isa.activation_size);
  std::vector<float> weights(TAPS * N);
  for (float& weight : weights) weight = between(-9, 9);
  for (int i = 0; i < TOKENS * 3 * N; ++i) inputs.set(i % TOKENS, i / TOKENS, between(-9, 9));
  const Rows rows = inputs, gates{rows.data + 4 * 2 * N, rows.stride};
  Program program(runtime);
  program.convolution({{slot, STATE, rows, 2 * N}, N, TAPS, weights.data(), nullptr, gates, output});
  run_with_drafts(program, inputs, TOKENS);
  for (int row = 1; row < TOKENS; ++row)
    for (int i = 0; i < N; ++i) {
      double sum = 0;
      for (int back = 0; back < TAPS && back <= row; ++back)
        sum += weights[(TAPS - 1 - back) * N + i] * inputs(row - back, i) * inputs(row - back, N + i) * inputs(row, 2 * N + i);
      expect(std::abs(output(row - 1, i) - sum) <= 0.004 * std::abs(sum), runtime, "a convolution");
    }
}

// The delta rule for one head, with a decay and a strength of a half.
void check_scan(Runtime& runtime) {
  constexpr int KEY = 10, VALUE = 37, TOKENS = 6;
  constexpr ScanLayout AT{1, 1, KEY, VALUE};
  constexpr int STATE = AT.parts() * AT.part_words(), WORDS = KEY + AT.input_words();
  Table mixed(TOKENS, WORDS), zeros(TOKENS, 1), slot(1, STATE + 2 * WORDS), output(TOKENS, VALUE);
  for (int i = 0; i < TOKENS * WORDS; ++i) mixed.set(i % TOKENS, i / TOKENS, between(-127, 127) / 64.0f);
  const Rows queries = mixed, inputs{queries.data + 4 * KEY, queries.stride};
  const float rate = -1, bias = 0;
  Program program(runtime);
  program.scan({{slot, STATE, inputs, AT.input_words()}, AT, {0}, queries, zeros, &rate, &bias, output, zeros});
  run_with_drafts(program, mixed, TOKENS);
  for (int column = 0; column < VALUE; ++column) {
    double state[KEY] = {};
    for (int row = 0; row < TOKENS; ++row) {
      double queried = 0, keyed = 0, recalled = 0, answer = 0;
      for (int i = 0; i < KEY; ++i) queried += std::pow(mixed(row, i), 2), keyed += std::pow(mixed(row, KEY + i), 2);
      const auto key = [&](int i) { return mixed(row, KEY + i) / std::sqrt(keyed); };
      for (int i = 0; i < KEY; ++i) recalled += (state[i] /= 2) * key(i);
      for (int i = 0; i < KEY; ++i) {
        state[i] += key(i) * (mixed(row, 2 * KEY + column) - recalled) / 2;
        answer += state[i] * mixed(row, i) / std::sqrt(queried * KEY);
      }
      expect(!row || std::abs(output(row - 1, column) - answer) < 1e-5, runtime, "a scan");
    }
  }
}

void check_sampling(Runtime& runtime) {
  constexpr int N = 1000, KEPT = 7;
  std::vector<float> logits(N);
  for (int i = 0; i < N; ++i) logits[i] = i * 377 % N / 64.0f;
  std::vector<float> sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  runtime.isa.top_k(logits.data(), N, KEPT);
  double total = 0;
  for (int i = 0; i < KEPT; ++i) total += std::exp(sorted[i] - sorted[0]);
  const Pick pick = runtime.isa.pick(logits.data(), N, -1);
  expect(logits[pick.token] == sorted[0] && std::abs(pick.log_sum - std::log(total)) < 1e-5, runtime, "sampling");
}

}  // namespace

int main(int arguments, char**) {
  for (const Isa* isa : available_isas()) {
    uint32_t digest = 0;
    if (arguments == 1) {
      Runtime runtime(isa->name, 1);
      random_bits.seed(0);
      for (int storage = Q8_0; storage < STORAGES; ++storage) digest += check_linear(runtime, Storage(storage));
      digest += check_linear(runtime, isa->full_storage);
      check_lora(runtime);
      check_experts(runtime);
      check_norm(runtime), check_attention(runtime, false), check_attention(runtime, true), check_sampling(runtime);
      check_convolution(runtime), check_scan(runtime);
    }
    std::printf("%s %08x\n", isa->name, digest);
  }
}
