// A thread's position in a grid that is counted in threads. The launch itself is one-dimensional.
// Each method is named after the Metal attribute whose value it returns.
#pragma once

namespace compat {

struct Place {
  // Starts at the first thread of threadgroup `number`.
  template <typename Params, typename Extent>
  Place(const Params& p, Extent full, uint number)
      : grid(p.grid[0], p.grid[1], p.grid[2]),
        groups(p.groups[0], p.groups[1], p.groups[2]),
        full(full.x, full.y, full.z),
        group(unravel(number, groups)),
        size(extent(0), extent(1), extent(2)),
        local(0),
        index(0) {}

  // Returns false if the threadgroup is partial and has no such thread.
  bool move_to(uint thread) {
    index = thread;
    // On a GPU the size of a full threadgroup is a constant, which makes dividing by it cheap.
    local = count(size) == count(full) ? unravel(thread, full) : unravel(thread, size);
    return thread < count(size);
  }

#ifdef __CUDACC_RTC__
  bool enter() { return move_to(threadIdx.x); }
#else
  // Runs the body for this thread alone, or for all threads of the threadgroup. One loop serves
  // both cases, so that the body is compiled only once.
  template <typename Body>
  void visit(bool alone, Body body) {
    const uint3 begin = local;
    const uint3 end = alone ? uint3(local.x + 1, local.y + 1, local.z + 1) : size;
    for (local.z = begin.z; local.z < end.z; ++local.z) {
      for (local.y = begin.y; local.y < end.y; ++local.y) {
        for (local.x = begin.x; local.x < end.x; ++local.x, ++index) body(*this);
      }
    }
  }
#endif

  uint3 thread_position_in_grid() const {
    return {group.x * full.x + local.x, group.y * full.y + local.y, group.z * full.z + local.z};
  }
  uint3 thread_position_in_threadgroup() const { return local; }
  uint3 threadgroup_position_in_grid() const { return group; }
  uint3 threads_per_grid() const { return grid; }
  uint3 threads_per_threadgroup() const { return size; }
  uint3 threadgroups_per_grid() const { return groups; }
  uint3 dispatch_threads_per_threadgroup() const { return full; }
  uint3 grid_origin() const { return 0; }
  uint3 grid_size() const { return grid; }
  uint thread_index_in_threadgroup() const { return index; }
  uint thread_index_in_simdgroup() const { return index % 32; }
  uint thread_index_in_quadgroup() const { return index % 4; }
  uint simdgroup_index_in_threadgroup() const { return index / 32; }
  uint quadgroup_index_in_threadgroup() const { return index / 4; }
  uint simdgroups_per_threadgroup() const { return (count(size) + 31) / 32; }
  uint quadgroups_per_threadgroup() const { return (count(size) + 3) / 4; }
  uint dispatch_simdgroups_per_threadgroup() const { return (count(full) + 31) / 32; }
  uint dispatch_quadgroups_per_threadgroup() const { return (count(full) + 3) / 4; }
  uint threads_per_simdgroup() const { return 32; }
  uint thread_execution_width() const { return 32; }

 private:
  static uint count(uint3 extent) { return extent.x * extent.y * extent.z; }

  static uint3 unravel(uint number, uint3 extent) {
    if (extent.y == 1 && extent.z == 1) return {number, 0u, 0u};
    const uint row = number / extent.x;
    return {number % extent.x, row % extent.y, row / extent.y};
  }

  uint extent(int axis) const {
    const uint left = lane_of(grid, axis) - lane_of(group, axis) * lane_of(full, axis);
    return left < lane_of(full, axis) ? left : lane_of(full, axis);
  }

  const uint3 grid, groups, full, group, size;
  uint3 local;
  uint index;
};

#ifdef __CUDACC_RTC__
constexpr uint block_size(uint x, uint y, uint z) { return (x * y * z + 31) / 32 * 32; }
#else
template <bool NeedsServices, typename Params, typename Body>
void run_threads(const Params& params, const jaxmps::HostThread& thread, Body body) {
  Place place(params, params.options, thread.threadgroup_position_in_grid[0]);
  const bool alone = NeedsServices || thread.services != nullptr;
  if (NeedsServices) {
    services = thread.services;
    running_lane = thread.thread_position_in_threadgroup[0] % 32;
  }
  if (alone && !place.move_to(thread.thread_position_in_threadgroup[0])) {
    return thread.services->leave();
  }
  place.visit(alone, body);
}
#endif

}  // namespace compat
