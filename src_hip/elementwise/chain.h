// Evaluates an expression that keeps no value but the last step's. A step reads its tensor when it
// needs it, so the registers hold several vectors of each thread, whose loads are all under way.
#pragma once

#include "elementwise/elementwise.h"

namespace dlops {

template <class Config>
struct EvaluateChain {
  using Args = ChainArgs;
  using Shared = NoSharedMemory;
  using Math = Functions<ScalarMachine>;
  static constexpr int kWidth = Args::kWidth, kTurns = Args::kTurns;

  struct Values {
    float at[kTurns][kWidth];
  };

  struct Loop {
    Values& left;
    const Values& right;

    template <Function kKind>
    DLOPS_DEVICE void run() const {
      if constexpr (is_light(kKind)) {
        DLOPS_UNROLL
        for (int i = 0; i < kTurns * kWidth; ++i) {
          float& value = left.at[i / kWidth][i % kWidth];
          value = Math::value<kKind>(value, right.at[i / kWidth][i % kWidth]);
        }
      }
    }
  };

  static DLOPS_DEVICE u32 vector_of(int turn) {
    return (block_x() * kTurns + turn) * Args::kThreads + thread_index();
  }

  // The last vector stands in for those past it.
  template <class T>
  static DLOPS_DEVICE T* address(const Args& args, const Args::Tensor& tensor, int turn) {
    u32 index = min_of(vector_of(turn), args.vectors - 1);
    const i32 column = args.row_vectors.peel(index), row = args.rows.peel(index);
    const i32 plane = index;
    return static_cast<T*>(tensor.data) +
           (column * kWidth + row * tensor.row_stride + plane * tensor.plane_stride);
  }

  template <class T>
  static DLOPS_DEVICE void load(const Args& args, const Args::Tensor& tensor, Values& values) {
    Vector<T, kWidth> raw[kTurns];
    DLOPS_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      raw[turn] = load_vector<kWidth>(address<T>(args, tensor, turn));
    }
    DLOPS_UNROLL
    for (int i = 0; i < kTurns * kWidth; ++i) {
      values.at[i / kWidth][i % kWidth] = raw[i / kWidth][i % kWidth];
    }
  }

  static DLOPS_DEVICE void fetch(const Args& args, Expression::Term term, Values& values) {
    if (term.source == Expression::kNumber) {
      DLOPS_UNROLL
      for (int i = 0; i < kTurns * kWidth; ++i) values.at[i / kWidth][i % kWidth] = term.number;
      return;
    }
    const Args::Tensor& tensor = args.in[term.source];
    if (tensor.dtype == DType::f32) return load<f32>(args, tensor, values);
    if (tensor.dtype == DType::f16) return load<f16>(args, tensor, values);
    load<bf16>(args, tensor, values);
  }

  template <class T>
  static DLOPS_DEVICE void store(const Args& args, const Values& values) {
    DLOPS_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (vector_of(turn) >= args.vectors) return;
      store_vector(address<T>(args, args.out, turn), Vector<T, kWidth>::rounded(values.at[turn]));
    }
  }

  static DLOPS_DEVICE void run(const Args& args, Shared&) {
    Values latest = {};
    DLOPS_NO_UNROLL
    for (int at = 0; at < args.expression.count; ++at) {
      const Expression::Step& step = args.expression.steps[at];
      Values right = latest;
      if (step.right.source != ElementwiseArgs::kLatest) fetch(args, step.right, right);
      if (step.left.source != ElementwiseArgs::kLatest) fetch(args, step.left, latest);
      Math::template dispatch<Function::leaky_relu>(step.function, Loop{latest, right});
    }
    if (args.out.dtype == DType::f32) return store<f32>(args, latest);
    if (args.out.dtype == DType::f16) return store<f16>(args, latest);
    store<bf16>(args, latest);
  }
};

}  // namespace dlops
