// NCCL. A message is a file in $MOCK_GPU_MAIL, and a call returns once all of its messages have arrived.
// Where real NCCL would hang or mix data up, because ranks made different calls, this ends the process and says so.
#define _GNU_SOURCE
#include <limits.h>
#include <nccl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "mock.h"

#define DIE(...) (fprintf(stderr, "mock NCCL: " __VA_ARGS__), abort())

enum { MOST_RANKS = 64, MOST_GROUPED = 4096, PATIENCE_SECONDS = 240 };

typedef enum { SEND, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, BROADCAST } Call;
static const char *CALL_NAMES[] = {"send", "all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast"};

struct ncclComm {
  char name[NCCL_UNIQUE_ID_BYTES];
  int size, rank, splits;
  _Atomic bool is_aborted;
  long sent[2][MOST_RANKS], received[2][MOST_RANKS];  // sends and collectives each keep an order of their own
};

_Atomic long mock_nccl_calls, mock_nccl_bytes;

// Messages.

typedef struct {
  Call call;
  size_t bytes;
} Header;

static void name_message(char *path, ncclComm_t comm, bool is_collective, int from, int to, long number) {
  snprintf(path, PATH_MAX, "%s/%s-%d-%d-%d-%ld", getenv("MOCK_GPU_MAIL"), comm->name, is_collective, from, to, number);
}

static void post(ncclComm_t comm, Call call, int to, const void *data, size_t bytes) {
  char path[PATH_MAX], draft[PATH_MAX + 8];
  name_message(path, comm, call != SEND, comm->rank, to, comm->sent[call != SEND][to]++);
  snprintf(draft, sizeof draft, "%s.draft", path);
  FILE *file = fopen(draft, "w");
  if (!file) DIE("cannot write %s\n", draft);
  fwrite(&(Header){call, bytes}, sizeof(Header), 1, file);
  if (is_moved(bytes)) fwrite(data, 1, bytes, file);
  fclose(file);
  rename(draft, path);
  if (to != comm->rank) mock_nccl_bytes += bytes;
}

static void collect(ncclComm_t comm, Call call, int from, void *data, size_t bytes) {
  char path[PATH_MAX];
  name_message(path, comm, call != SEND, from, comm->rank, comm->received[call != SEND][from]++);
  FILE *file;
  for (time_t start = time(NULL); !(file = fopen(path, "r")); usleep(1000)) {
    if (comm->is_aborted) return;  // as a real kernel does, with whatever is in its buffers
    if (time(NULL) - start > PATIENCE_SECONDS) DIE("rank %d never joined a %s\n", from, CALL_NAMES[call]);
  }
  Header header;
  fread(&header, sizeof header, 1, file);
  if (header.call != call || header.bytes != bytes)
    DIE("rank %d is in a %s of %zu bytes, and rank %d in a %s of %zu\n", comm->rank, CALL_NAMES[call], bytes, from,
        CALL_NAMES[header.call], header.bytes);
  if (is_moved(bytes) && fread(data, 1, bytes, file) != bytes) DIE("%s is cut short\n", path);
  fclose(file);
  unlink(path);
}

// Each rank gets the `bytes` that lie `stride` after those of the rank before.
static void post_to_all(ncclComm_t comm, Call call, const char *data, size_t bytes, size_t stride) {
  for (int peer = 0; peer < comm->size; peer++) post(comm, call, peer, data + peer * stride, bytes);
}

// Arithmetic.

static size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

typedef union {
  float value;
  uint32_t bits;
} Float;

static float from_bfloat16(uint16_t half) { return (Float){.bits = (uint32_t)half << 16}.value; }

static uint16_t to_bfloat16(float value) {
  uint32_t bits = (Float){value}.bits;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, and ties to even
}

#define COMBINED(a, b) \
  (op == ncclMax ? (a > b ? a : b) : op == ncclMin ? (a < b ? a : b) : op == ncclProd ? a * b : a + b)
#define FOLD(Type, load, store)                                                   \
  for (size_t i = 0; i < count; i++) {                                            \
    __auto_type a = load(((Type *)total)[i]);                                     \
    __auto_type b = load(((const Type *)term)[i]);                                \
    ((Type *)total)[i] = store(COMBINED(a, b) / divisor);                         \
  }                                                                               \
  return

static void fold(void *total, const void *term, size_t count, ncclDataType_t type, ncclRedOp_t op, int divisor) {
  switch (type) {
    case ncclInt8: FOLD(int8_t, , );
    case ncclUint8: FOLD(uint8_t, , );
    case ncclInt32: FOLD(int32_t, , );
    case ncclInt64: FOLD(int64_t, , );
    case ncclFloat16: FOLD(_Float16, , );
    case ncclBfloat16: FOLD(uint16_t, from_bfloat16, to_bfloat16);
    case ncclFloat32: FOLD(float, , );
    case ncclFloat64: FOLD(double, , );
    default: DIE("cannot reduce type %d\n", type);
  }
}

// Collectives.

static ncclResult_t reduce(ncclComm_t comm, Call call, const void *data, void *total, size_t count, ncclDataType_t type,
                           ncclRedOp_t op) {
  size_t bytes = count * width(type);
  mock_nccl_calls++;
  post_to_all(comm, call, data, bytes, call == REDUCE_SCATTER ? bytes : 0);
  collect(comm, call, 0, total, bytes);
  void *term = malloc(bytes);
  for (int peer = 1; peer < comm->size; peer++) {
    collect(comm, call, peer, term, bytes);
    int divisor = op == ncclAvg && peer == comm->size - 1 ? comm->size : 1;
    if (is_moved(bytes)) fold(total, term, count, type, op, divisor);
  }
  free(term);
  return ncclSuccess;
}

static ncclResult_t exchange(ncclComm_t comm, Call call, const void *data, char *pieces, size_t bytes) {
  mock_nccl_calls++;
  post_to_all(comm, call, data, bytes, call == ALL_TO_ALL ? bytes : 0);
  for (int peer = 0; peer < comm->size; peer++) collect(comm, call, peer, pieces + peer * bytes, bytes);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *data, void *total, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return reduce(comm, ALL_REDUCE, data, total, count, type, op);
}

ncclResult_t ncclReduceScatter(const void *data, void *total, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return reduce(comm, REDUCE_SCATTER, data, total, count, type, op);
}

ncclResult_t ncclAllGather(const void *data, void *pieces, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return exchange(comm, ALL_GATHER, data, pieces, count * width(type));
}

ncclResult_t ncclAlltoAll(const void *data, void *pieces, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return exchange(comm, ALL_TO_ALL, data, pieces, count * width(type));
}

ncclResult_t ncclBroadcast(const void *data, void *copy, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  mock_nccl_calls++;
  if (comm->rank == root) post_to_all(comm, BROADCAST, data, count * width(type), 0);
  collect(comm, BROADCAST, root, copy, count * width(type));
  return ncclSuccess;
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

// Sends and receives. The receives of a group wait until it ends, when all of its sends have left.

typedef struct {
  ncclComm_t comm;
  int from;
  void *data;
  size_t bytes;
} Receive;

static __thread Receive receives[MOST_GROUPED];
static __thread int waiting, open_groups;

ncclResult_t ncclGroupStart(void) {
  open_groups++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  if (--open_groups) return ncclSuccess;
  mock_nccl_calls += waiting > 0;
  for (Receive *each = receives; each < receives + waiting; each++)
    collect(each->comm, SEND, each->from, each->data, each->bytes);
  return ANSWER(&waiting, 0);
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int to, ncclComm_t comm,
                      cudaStream_t stream) {
  post(comm, SEND, to, data, count * width(type));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t stream) {
  if (waiting == MOST_GROUPED) DIE("a group has more than %d receives\n", MOST_GROUPED);
  ncclGroupStart();
  receives[waiting++] = (Receive){comm, from, data, count * width(type)};
  return ncclGroupEnd();
}

// Communicators.

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  static _Atomic int made;
  *id = (ncclUniqueId){0};
  snprintf(id->internal, sizeof id->internal, "%d.%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  if (size > MOST_RANKS) return ncclInvalidArgument;
  *made = malloc(sizeof **made);
  **made = (struct ncclComm){.size = size, .rank = rank};
  memcpy((*made)->name, id.internal, sizeof id.internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made, ncclConfig_t *config) {
  struct {
    int color, key;
  } own = {color, key}, all[MOST_RANKS];
  exchange(comm, ALL_GATHER, &own, (char *)all, sizeof own);
  comm->splits++;
  if (color == NCCL_SPLIT_NOCOLOR) return ANSWER(made, NULL);

  int size = 0, rank = 0;
  for (int peer = 0; peer < comm->size; peer++) {
    if (all[peer].color != color) continue;
    size++;
    rank += all[peer].key < key || (all[peer].key == key && peer < comm->rank);
  }
  ncclUniqueId id = {0};
  snprintf(id.internal, sizeof id.internal, "%.100s.%d.%d", comm->name, comm->splits, color);
  return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return ANSWER(error, ncclSuccess); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return ANSWER(size, comm->size); }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return ANSWER(rank, comm->rank); }
