/* Eight threads make the same random calls at once, and must get what one thread gets alone.
 * Meanwhile the main thread resizes the pool, and outdates and evicts their plans.
 */
#include <pthread.h>

#include "run_call.h"

enum { THREADS = 8, CALLS = 12 * OPS, MOST_ELEMENTS = 1 << 17, CACHED_PLANS = 4096 };

static uint64_t hash_of(int seed) {
  Call call;
  choose_call(&call, seed, 0);
  return add_results(&call) == DLOPS_OK && is_small(&call, MOST_ELEMENTS) ? run_call(&call) : 0;
}

static void* make_calls(void* hashes) {
  for (int seed = 0; seed < CALLS; ++seed) ((uint64_t*)hashes)[seed] = hash_of(seed);
  return NULL;
}

static void plan_a_copy(int64_t elements) {
  const dlops_tensor x = {{NULL, {kDLCPU, 0}, 1, DTYPES[0], &elements, NULL, 0}, 0, NULL, 0};
  const dlops_tensor* tensors[] = {&x, &x};
  dlops_copy_params params;
  dlops_plan* plan;
  EXPECT(dlops_params_init(DLOPS_OP_COPY, &params, sizeof params) == DLOPS_OK);
  EXPECT(dlops_plan_create(DLOPS_OP_COPY, &params, tensors, 2, &plan) == DLOPS_OK);
  dlops_plan_release(plan);
}

int main(void) {
  static uint64_t hashes[THREADS][CALLS];
  pthread_t threads[THREADS];
  EXPECT(dlops_set_num_threads(3) == DLOPS_OK);
  for (int index = 0; index < THREADS; ++index) {
    EXPECT(pthread_create(&threads[index], NULL, make_calls, hashes[index]) == 0);
  }
  for (int step = 1; step <= CACHED_PLANS + 500; ++step) {
    plan_a_copy(step);
    if (step % 500) continue;
    EXPECT(dlops_set_num_threads(2 + step / 500 % 6) == DLOPS_OK);
    dlops_tuning_clear();
  }
  for (int index = 0; index < THREADS; ++index) EXPECT(pthread_join(threads[index], NULL) == 0);

  EXPECT(dlops_set_num_threads(1) == DLOPS_OK);
  int ran = 0;
  for (int seed = 0; seed < CALLS; ++seed) {
    const uint64_t alone = hash_of(seed);
    ran += alone != 0;
    for (int index = 0; index < THREADS; ++index) EXPECT(hashes[index][seed] == alone);
  }
  EXPECT(ran > CALLS / 2);
  return 0;
}
