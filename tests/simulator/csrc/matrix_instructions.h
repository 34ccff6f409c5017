// The matrix units' products, and the loads and stores that serve them.
#pragma once

#include "fragments.h"
#include "instruction_set.h"

namespace simulator {

// One block of a 16-bit matrix. In ldmatrix and stmatrix, lane 8n + i has the address of line i of
// block n.
struct Block {
  uint16_t lines[8][8];

  template <bool kTransposed>
  uint16_t& held_by(int lane, int half) {
    const int line = lane / 4, place = lane % 4 * 2 + half;
    return kTransposed ? lines[place][line] : lines[line][place];
  }
};

template <int kBlocks, bool kTransposed>
void load_matrix(const Step& step) {
  Block blocks[kBlocks];
  for (int lane = 0; lane < 8 * kBlocks; ++lane) {
    step.shared.read(step.address(kBlocks, lane), blocks[lane / 8].lines[lane % 8], kChunkBytes);
  }
  for (int n = 0; n < kBlocks; ++n) {
    for (int lane = 0; lane < kLanes; ++lane) {
      step[n][lane] = to_register(Pair{blocks[n].template held_by<kTransposed>(lane, 0),
                                       blocks[n].template held_by<kTransposed>(lane, 1)});
    }
  }
}

template <int kBlocks, bool kTransposed>
void store_matrix(const Step& step) {
  Block blocks[kBlocks];
  for (int n = 0; n < kBlocks; ++n) {
    for (int lane = 0; lane < kLanes; ++lane) {
      blocks[n].template held_by<kTransposed>(lane, 0) = step[2 + n][lane];
      blocks[n].template held_by<kTransposed>(lane, 1) = step[2 + n][lane] >> 16;
    }
  }
  for (int lane = 0; lane < 8 * kBlocks; ++lane) {
    step.shared.write(step.address(0, lane), blocks[lane / 8].lines[lane % 8], kChunkBytes);
  }
}

inline void read_sum(float& sum, uint64_t bits) { sum = from_register<float>(bits); }
inline void write_sum(float sum, uint64_t& bits) { bits = to_register(sum); }

// mma: 4 results, 4 registers of the left operand, 2 of the right, and 4 of the sums so far.
template <class T>
void warp_product(const Step& step) {
  Matrix<kProductRows, 8> sums;
  for_each_sum<8>(step, 10, sums, read_sum);
  multiply_add<T, 8>(step.matrix_unit, left_fragment<T>(step, 4), right_fragment<T>(step, 8), sums);
  for_each_sum<8>(step, 0, sums, write_sum);
}

// wgmma: the sums; the left operand, in 4 registers or by its descriptor; the right's descriptor;
// whether to keep the sums; two signs; and for 16 bits, whether each descriptor is transposed.
// Each of four warps takes 16 of its 64 rows.
template <class T, int kColumns, bool kLeftInRegisters>
void group_product(const Step& step) {
  constexpr int kLeft = kColumns / 2, kRight = kLeft + (kLeftInRegisters ? 4 : 1);
  require(step[kRight + 2][0] == 1 && step[kRight + 3][0] == 1,
          "unknown instruction: wgmma that negates an operand");
  const auto descriptor = [&](int operand, int flag_from_end) {
    return Descriptor(step[operand][0],
                      sizeof(T) == 2 && step[step.operands.size() - flag_from_end][0]);
  };
  Matrix<kProductRows, kProductDepth<T>> left;
  if constexpr (kLeftInRegisters) {
    left = left_fragment<T>(step, kLeft);
  } else {
    const auto put = [&](int row, int depth, float value) { left[row][depth] = value; };
    descriptor(kLeft, 2).template read<T>(step, step.warp.number % 4 * kProductRows, kProductRows,
                                          put);
  }
  Matrix<kProductDepth<T>, kColumns> right;
  const auto put = [&](int column, int depth, float value) { right[depth][column] = value; };
  descriptor(kRight, 1).template read<T>(step, 0, kColumns, put);

  Matrix<kProductRows, kColumns> sums = {};
  if (from_register<bool>(step[kRight + 1][0])) for_each_sum<kColumns>(step, 0, sums, read_sum);
  multiply_add<T, kColumns>(step.matrix_unit, left, right, sums);
  for_each_sum<kColumns>(step, 0, sums, write_sum);
}

template <class T, int... kColumns>
void add_products_of_widths(InstructionSet& set, const std::string& type) {
  const std::string depth = "k" + std::to_string(kProductDepth<T>), types = ".f32" + type + type;
  set.add("mma.sync.aligned.m16n8" + depth + ".row.col" + types + ".f32", 14, warp_product<T>,
          Kind::kWarpWide);
  const auto name = [&](int columns) {
    return "wgmma.mma_async.sync.aligned.m64n" + std::to_string(columns) + depth + types;
  };
  constexpr int kFlag = sizeof(T) == 2;
  ((set.add(name(kColumns), kColumns / 2 + 8 + kFlag, group_product<T, kColumns, true>,
            Kind::kWarpWide),
    set.add(name(kColumns), kColumns / 2 + 5 + 2 * kFlag, group_product<T, kColumns, false>,
            Kind::kWarpWide)),
   ...);
}

template <class T>
void add_products(InstructionSet& set, const std::string& type) {
  add_products_of_widths<T, 8, 16, 32, 64, 128, 256>(set, type);
}

template <int kBlocks>
void add_matrix_accesses(InstructionSet& set) {
  const std::string shape = "matrix.sync.aligned.m8n8.x" + std::to_string(kBlocks);
  const std::string plain = shape + ".shared.b16", transposed = shape + ".trans.shared.b16";
  set.add("ld" + plain, kBlocks + 2, load_matrix<kBlocks, false>, Kind::kWarpWide);
  set.add("ld" + transposed, kBlocks + 2, load_matrix<kBlocks, true>, Kind::kWarpWide);
  set.add("st" + plain, kBlocks + 2, store_matrix<kBlocks, false>, Kind::kWarpWide);
  set.add("st" + transposed, kBlocks + 2, store_matrix<kBlocks, true>, Kind::kWarpWide);
}

inline void add_matrix_instructions(InstructionSet& set) {
  add_matrix_accesses<1>(set);
  add_matrix_accesses<2>(set);
  add_matrix_accesses<4>(set);
  add_products<Half>(set, ".f16");
  add_products<BFloat>(set, ".bf16");
  add_products<TensorFloat>(set, ".tf32");

  const auto commit = [](const Step& step) { step.warp.product_reads.commit(); };
  const auto wait = [](const Step& step) {
    const auto end = [&](uint32_t address) { step.shared.end_product_read(address); };
    step.warp.product_reads.wait(step[0][0], end);
  };
  set.add("wgmma.commit_group.sync.aligned", 0, commit, Kind::kWarpWide);
  set.add("wgmma.wait_group.sync.aligned", 1, wait, Kind::kWarpWide);
  // Here a product is done at once, and sees every earlier write.
  set.add("wgmma.fence.sync.aligned", 0, [](const Step&) {}, Kind::kWarpWide);
  set.add("fence.proxy.async.shared", 0, [](const Step&) {});
}

}  // namespace simulator
