// A team of blocks per cloud. `block` is a team of one and needs one barrier per sample; `cooperative`
// spreads a cloud over many multiprocessors and adds a grid barrier. Points stay in registers where they fit,
// and otherwise (the `_memory` variants) in a transposed copy.
//
// Those variants take one sample per barrier. `rounds` takes many (parallel_rounds.cu).
#include "cloud/spatial_sort.cuh"
#include "farthest_point_sample/parallel_rounds.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kMostThreads = 512;
constexpr int kMostInRegisters = 20;  // four registers a point, out of the 128 that a thread may have
constexpr int kBlockCapacity = kMostThreads * kMostInRegisters;

// Distances are compared by their bits, which the warp-reduce instruction takes.
template <class T>
struct alignas(2 * sizeof(T)) Candidate {
  using Key = BitsOf<T>;
  static constexpr Key kAbsent = -1;

  Key key;
  int32_t index;

  static __device__ Candidate none() { return {kAbsent, INT32_MAX}; }

  // Points must be offered in ascending order, so that the lowest index keeps a tie.
  __device__ void offer(Key other_key, int32_t other_index) {
    if (other_key > key) key = other_key, index = other_index;
  }

  __device__ Candidate best_in_warp() const {
    const Key largest = warp_max(key);
    return {largest, warp_min(key == largest ? index : INT32_MAX)};
  }
};

// One thread's share of a cloud: the points first, first + step, and so on.
template <class T>
struct Share {
  const T* points;
  int64_t dimensions, start;
  int32_t length, first, step;

  // The start outranks infinity, so the first round picks it, or else the lowest finite point.
  __device__ BitsOf<T> initial_key(int32_t index) const {
    if (index >= length || !is_finite_point(points + index * dimensions, dimensions))
      return Candidate<T>::kAbsent;
    return bit_cast<BitsOf<T>>(T(INFINITY)) + (index == start);
  }
};

// Up to three coordinates. Missing ones are zero, which leaves every distance as it is.
template <int capacity>
class InRegisters {
 public:
  __device__ Candidate<float> load(const Share<float>& share, float*, int64_t) {
    Candidate<float> best = Candidate<float>::none();
#pragma unroll
    for (int slot = 0; slot < capacity; ++slot) {
      const int32_t index = share.first + slot * share.step;
      keys_[slot] = share.initial_key(index);
      read(share, index, keys_[slot] >= 0, coordinates_[slot]);
      best.offer(keys_[slot], slot);
    }
    return with_index(share, best);
  }

  __device__ Candidate<float> add_sample(const Share<float>& share, int32_t sample, bool is_mine) {
    float centre[3];
    read(share, sample, true, centre);
    if (is_mine) {
#pragma unroll
      for (int slot = 0; slot < capacity; ++slot) {
        if (slot == best_slot_) keys_[slot] = Candidate<float>::kAbsent;
      }
    }
    Candidate<float> best = Candidate<float>::none();
#pragma unroll
    for (int slot = 0; slot < capacity; ++slot) {
      const float distance =
          sum_of_squares<3>(3, [&](int64_t axis) { return coordinates_[slot][axis] - centre[axis]; });
      keys_[slot] = smaller(bit_cast<int32_t>(distance), keys_[slot]);
      best.offer(keys_[slot], slot);
    }
    return with_index(share, best);
  }

 private:
  static __device__ void read(const Share<float>& share, int32_t index, bool exists, float (&point)[3]) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      point[axis] = exists && axis < share.dimensions ? share.points[index * share.dimensions + axis] : 0.0f;
    }
  }

  // The loops offer slot numbers, which are constants and so take no registers.
  __device__ Candidate<float> with_index(const Share<float>& share, Candidate<float> best) {
    best_slot_ = best.index;
    if (best.key >= 0) best.index = share.first + best.index * share.step;
    return best;
  }

  float coordinates_[capacity][3];
  int32_t keys_[capacity], best_slot_;
};

// A row of keys, then one for each coordinate, so that warps read consecutive addresses. A thread touches
// only its own points.
template <class T>
class InMemory {
 public:
  __device__ Candidate<T> load(const Share<T>& share, T* rows, int64_t stride) {
    keys_ = reinterpret_cast<BitsOf<T>*>(rows), columns_ = rows + stride, stride_ = stride;
    Candidate<T> best = Candidate<T>::none();
    for (int32_t index = share.first; index < share.length; index += share.step) {
      const BitsOf<T> key = keys_[index] = share.initial_key(index);
      for (int64_t axis = 0; axis < share.dimensions; ++axis) {
        columns_[axis * stride + index] = key < 0 ? T(0) : share.points[index * share.dimensions + axis];
      }
      best.offer(key, index);
    }
    return best;
  }

  __device__ Candidate<T> add_sample(const Share<T>& share, int32_t sample, bool is_mine) {
    if (is_mine) keys_[sample] = Candidate<T>::kAbsent;
    return share.dimensions == 3 ? lower<3>(share, sample) : lower<kAnyDimensions>(share, sample);
  }

 private:
  template <int fixed_dimensions>
  __device__ Candidate<T> lower(const Share<T>& share, int32_t sample) {
    constexpr int kInFlight = 4;  // all their loads are issued before the first store
    const T* centre = share.points + sample * share.dimensions;
    Candidate<T> best = Candidate<T>::none();
    for (int32_t first = share.first; first < share.length; first += kInFlight * share.step) {
      BitsOf<T> old_keys[kInFlight], new_keys[kInFlight];
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const int32_t index = first + slot * share.step < share.length ? first + slot * share.step : first;
        old_keys[slot] = keys_[index];
        new_keys[slot] = bit_cast<BitsOf<T>>(sum_of_squares<fixed_dimensions>(
            share.dimensions, [&](int64_t axis) { return columns_[axis * stride_ + index] - centre[axis]; }));
      }
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const int32_t index = first + slot * share.step;
        if (index >= share.length) break;
        if (new_keys[slot] < old_keys[slot]) keys_[index] = new_keys[slot];
        best.offer(smaller(new_keys[slot], old_keys[slot]), index);
      }
    }
    return best;
  }

  BitsOf<T>* keys_;
  T* columns_;
  int64_t stride_;
};

template <class T>
struct Teams {
  int64_t first_cloud;
  int blocks;                // in each team
  Candidate<T>* candidates;  // (2, blocks in the launch), if a team has several
  T* rows;                   // (teams, dimensions + 1, size), for InMemory
};

// Every lane gets the best of `count` candidates.
template <class T>
__device__ __forceinline__ Candidate<T> best_of_team(const Candidate<T>* candidates, int count) {
  Candidate<T> best = Candidate<T>::none();
  for (int block = lane_id(); block < count; block += kWarpSize) {
    const Candidate<T> other = candidates[block];
    if (other.key > best.key || (other.key == best.key && other.index < best.index)) best = other;
  }
  return best.best_in_warp();
}

template <class T, class Storage>
__global__ void __launch_bounds__(kMostThreads, 1)
    sample_clouds(FarthestPointSample<T> args, Teams<T> teams) {
  // Rounds alternate between two sets of slots. A warp can write to a set again only after the next
  // round's barrier, which every reader of that set has then passed.
  constexpr int kSlots = kMostThreads / kWarpSize;
  MESHATTN_SHARED(Candidate<T>, warp_candidates, 2 * kSlots);
  const int team = blockIdx.x / teams.blocks, warps = blockDim.x / kWarpSize;
  const int64_t cloud = teams.first_cloud + team;
  const Share<T> share{args.points + cloud * args.size * args.dimensions,
                       args.dimensions,
                       args.starts ? args.starts[cloud] : args.start,
                       length_of(args.lengths, cloud, args.size),
                       int32_t(blockIdx.x % teams.blocks * blockDim.x + threadIdx.x),
                       int32_t(teams.blocks * blockDim.x)};
  Storage storage;
  T* const rows = teams.rows ? teams.rows + team * (args.dimensions + 1) * args.size : nullptr;
  Candidate<T> mine = storage.load(share, rows, args.size);

  // An exhausted cloud keeps going, because the other teams need it at the grid barrier.
  for (int64_t round = 0; round < args.count; ++round) {
    Candidate<T>* slots = warp_candidates + (round & 1) * kSlots;
    Candidate<T> best = mine.best_in_warp();
    if (lane_id() == 0) slots[warp_id()] = best;
    __syncthreads();
    best = (lane_id() < warps ? slots[lane_id()] : Candidate<T>::none()).best_in_warp();
    if (teams.blocks > 1) {
      Candidate<T>* published = teams.candidates + (round & 1) * gridDim.x;
      if (threadIdx.x == 0) published[blockIdx.x] = best;
      sync_grid();
      best = best_of_team(published + team * teams.blocks, teams.blocks);
    }
    if (share.first == 0) args.indices[cloud * args.count + round] = best.key < 0 ? -1 : best.index;
    if (best.key >= 0) mine = storage.add_sample(share, best.index, mine.index == best.index);
  }
}

// Runs the clouds in as few launches as there is room for.
template <class T, class Storage>
void launch_teams(const FarthestPointSample<T>& args, const Context& context, int blocks, int64_t threads) {
  const bool cooperative = blocks > 1;
  const int64_t at_once =
      smaller<int64_t>(args.batch, (cooperative ? multiprocessor_count(context) : INT32_MAX) / blocks);
  Teams<T> teams{0, blocks, nullptr, nullptr};
  if (cooperative) teams.candidates = context.scratch<Candidate<T>>(2 * at_once * blocks);
  if (std::is_same_v<Storage, InMemory<T>>)
    teams.rows = context.scratch<T>(at_once * (args.dimensions + 1) * args.size);
  const int block_size =
      int(smaller<int64_t>(round_up(larger<int64_t>(threads, 1), kWarpSize), kMostThreads));
  for (; teams.first_cloud < args.batch; teams.first_cloud += at_once) {
    const int64_t clouds = smaller(at_once, args.batch - teams.first_cloud);
    const LaunchShape shape{dim3(clouds * blocks), block_size, 0, cooperative};
    launch(sample_clouds<T, Storage>, shape, context, args, teams);
  }
}

template <int capacity>
void launch_in_registers(const FarthestPointSample<float>& args, const Context& context, int64_t blocks) {
  launch_teams<float, InRegisters<capacity>>(args, context, int(blocks),
                                             ceil_divide(args.size, blocks * capacity));
}

// Few warps make the barrier cheap, and few points a thread make the update short.
void run_in_registers(const FarthestPointSample<float>& args, const Context& context, int64_t blocks) {
  const int64_t per_block = ceil_divide(args.size, blocks);
  if (per_block <= 512) return launch_in_registers<4>(args, context, blocks);
  if (per_block <= 2048) return launch_in_registers<8>(args, context, blocks);
  if (per_block <= 12 * kMostThreads) return launch_in_registers<12>(args, context, blocks);
  launch_in_registers<kMostInRegisters>(args, context, blocks);
}

// The sort and the first rounds take as long as a few hundred grid barriers, or a thousand samples in one
// block.
bool are_rounds_faster(const FarthestPointSample<float>& args, const Context& context) {
  if (args.size > kBlockCapacity) return args.count >= 256;
  return smaller(args.count, args.size) >= 2048 && 4 * args.batch <= multiprocessor_count(context);
}

template <class T>
void run(const FarthestPointSample<T>& args, const Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if (can_sort_spatially(args) && context.prefers("rounds", are_rounds_faster(args, context)))
      return sample_in_parallel_rounds(args, context);
  }
  const int64_t multiprocessors = multiprocessor_count(context);
  const auto forced = [&](const char* variant) { return context.prefers(variant, false); };
  const bool one_block = forced("block") || forced("block_memory");
  const bool many_blocks = forced("cooperative") || forced("cooperative_memory");
  const bool in_registers = std::is_same_v<T, float> && args.dimensions <= 3 &&
                            args.size <= (one_block ? 1 : multiprocessors) * kBlockCapacity &&
                            !forced("block_memory") && !forced("cooperative_memory");

  // A grid barrier costs about as much as one block takes over this many coordinates.
  const int64_t work = args.size * (in_registers ? 3 : args.dimensions),
                work_per_barrier = 3 * kBlockCapacity;
  int64_t blocks = 1;
  if (many_blocks || (!one_block && work > work_per_barrier)) {
    const int64_t useful = ceil_divide(work, work_per_barrier / 12);
    const int64_t needed = in_registers ? ceil_divide(args.size, kBlockCapacity) : 1;
    blocks =
        larger(smaller(useful, multiprocessors / args.batch), larger<int64_t>(needed, many_blocks ? 2 : 1));
    blocks = smaller(blocks, multiprocessors);
  }

  if constexpr (std::is_same_v<T, float>) {
    if (in_registers) return run_in_registers(args, context, blocks);
  }
  launch_teams<T, InMemory<T>>(args, context, int(blocks), ceil_divide(args.size, blocks));
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, FarthestPointSample)
