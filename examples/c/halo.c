// The heat equation on a periodic grid, in one band of rows for each MPI rank. MPI only swaps the addresses and sums
// the result. At each step a rank puts its edge rows straight into its neighbours' grids.
//
//   mpicc -O2 halo.c $(pkg-config --cflags --libs verbus) -lm -o halo
//   mpirun -n 128 ./halo 'rdma://0.0.0.0:0?local=shm' [STEPS [ROWS COLUMNS]]
//
// It starts from a wave that each step damps by a known factor, so a halo that is late or misplaced shows in the result.

#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbus.h>

#define TIMEOUT_NS 120000000000
#define ADDRESS_MAX 1024
#define PI 3.14159265358979323846

// Each rank is the client of the one below it, and so the server of the one above.
enum { ABOVE, BELOW, SERVER, CLIENT };

static int rank, ranks;
static size_t rows = 64, columns = 1024;

// Two grids, which the steps use in turn, so that a neighbour that is one step ahead overwrites nothing that is needed.
// Each has a halo row before and after the rank's own.
static double *grids;
static verbus_region *region;

static verbus_server *server;
static verbus_client *client;
static verbus_wait_set *set;

static struct {
  verbus_remote *remote;
  verbus_exposure *exposures[2];
  // For the halo row, in each of the neighbour's grids, that this rank fills.
  verbus_token tokens[2];
  int is_putting, has_spoken;
} sides[2];

// The rank above waits for this answer.
static verbus_reply *unanswered;

static void fail(const char *cause) {
  fprintf(stderr, "halo: rank %d: %s\n", rank, cause);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static int check(int result) {
  if (result < 0) fail(verbus_last_error());
  return result;
}

static double *row_at(int grid, size_t row) { return grids + ((size_t)grid * (rows + 2) + row) * columns; }

static verbus_span span_of(int grid, size_t row) {
  return (verbus_span){region, (size_t)(row_at(grid, row) - grids) * sizeof(double), columns * sizeof(double)};
}

// A neighbour's first message has its tokens. Each later one says that its put has completed.
static void hear(int side, const void *data, size_t len) {
  if (len == sizeof sides[side].tokens) memcpy(sides[side].tokens, data, len);
  sides[side].has_spoken = 1;
}

static void on_request(void *context, const verbus_request *request) {
  (void)context;
  unanswered = request->reply;
  hear(ABOVE, request->data, request->len);
}

static void on_outcome(void *context, const verbus_outcome *outcome) {
  (void)context;
  check(outcome->status);
  hear(BELOW, outcome->data, outcome->len);
}

static void on_completion(void *is_putting, const verbus_completion *completion) {
  check(completion->status);
  *(int *)is_putting = 0;
}

// Handles whatever is ready, until a callback has given the flag this value.
static void wait_until(const int *flag, int value) {
  while (*flag != value) {
    const uint64_t *keys;
    const int count = check(verbus_wait_set_wait(set, TIMEOUT_NS, &keys));
    if (count == 0) fail("a neighbour is silent");
    for (const uint64_t *key = keys; key < keys + count; key++) {
      check(*key == SERVER   ? verbus_server_poll(server, 1, on_request, NULL)
            : *key == CLIENT ? verbus_client_poll(client, 1, on_outcome, NULL)
                             : verbus_remote_poll(sides[*key].remote, 1, on_completion, &sides[*key].is_putting));
    }
  }
}

static void wait_to_hear(int side) {
  wait_until(&sides[side].has_spoken, 1);
  sides[side].has_spoken = 0;
}

// Lets one neighbour write the halo rows on its side, and nothing else.
static void expose(int side, verbus_token tokens[2]) {
  check(verbus_wait_set_add(set, sides[side].remote, (uint64_t)side));
  for (int grid = 0; grid < 2; grid++) {
    const verbus_span halo = span_of(grid, side == ABOVE ? 0 : rows + 1);
    check(verbus_remote_expose(sides[side].remote, halo, VERBUS_WRITE, &tokens[grid], &sides[side].exposures[grid]));
  }
}

// Listens on `node`, and returns the node that dials the rank below.
static verbus_node *meet_neighbours(verbus_node *node) {
  const char *own;
  char theirs[ADDRESS_MAX];
  verbus_node *dialler;
  verbus_token tokens[2];
  check(verbus_server_new(node, "halo", &server));
  check(verbus_node_advertised_address(node, &own));
  MPI_Sendrecv(own, (int)strlen(own) + 1, MPI_CHAR, (rank + ranks - 1) % ranks, 0, theirs, ADDRESS_MAX, MPI_CHAR,
               (rank + 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);

  check(verbus_node_new(theirs, &dialler));
  check(verbus_client_new(dialler, "halo", &client));
  check(verbus_client_wait_for_server(client, TIMEOUT_NS));
  check(verbus_wait_set_new(node, &set));
  check(verbus_wait_set_add(set, server, SERVER));
  check(verbus_wait_set_add(set, client, CLIENT));

  check(verbus_client_remote(client, &sides[BELOW].remote));
  expose(BELOW, tokens);
  check(verbus_client_request(client, tokens, sizeof tokens, TIMEOUT_NS, NULL));
  wait_to_hear(ABOVE);
  check(verbus_reply_remote(unanswered, &sides[ABOVE].remote));
  expose(ABOVE, tokens);
  check(verbus_reply_send(unanswered, tokens, sizeof tokens));
  wait_to_hear(BELOW);
  return dialler;
}

static void exchange_halos(int grid) {
  for (int side = ABOVE; side <= BELOW; side++) {
    const verbus_span edge = span_of(grid, side == ABOVE ? 1 : rows);
    check(verbus_remote_put(sides[side].remote, &sides[side].tokens[grid], 0, edge, NULL));
    sides[side].is_putting = 1;
  }
  // A put is not ordered with messages, so each neighbour is told once it has completed.
  wait_until(&sides[BELOW].is_putting, 0);
  check(verbus_client_request(client, NULL, 0, TIMEOUT_NS, NULL));
  wait_until(&sides[ABOVE].is_putting, 0);
  wait_to_hear(ABOVE);
  check(verbus_reply_send(unanswered, NULL, 0));
  wait_to_hear(BELOW);
}

// Each point becomes the mean of itself and its four neighbours.
static void diffuse(int from) {
  for (size_t row = 1; row <= rows; row++) {
    const double *above = row_at(from, row - 1), *own = row_at(from, row), *below = row_at(from, row + 1);
    double *next = row_at(!from, row);
    for (size_t x = 0; x < columns; x++) {
      next[x] = (own[x] + above[x] + below[x] + own[x ? x - 1 : columns - 1] + own[x + 1 < columns ? x + 1 : 0]) / 5;
    }
  }
}

// The wave's phase from one row, and from one column, to the next. No two ranks have the same rows.
static double row_phase(void) { return 2 * PI * (ranks + 1) / ((double)rows * ranks); }
static double column_phase(void) { return 2 * PI / (double)columns; }

static double wave(size_t row, size_t x) {
  return cos(row_phase() * (double)((size_t)rank * rows + row) + column_phase() * (double)x);
}

// Counts the peers on shared memory, and the others.
static void count_peer(void *counts, const verbus_stats *stats) {
  if (stats->peer) ((int *)counts)[!stats->peer->is_shm]++;
}

int main(int count, char **arguments) {
  verbus_node *node;
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int steps = count > 2 ? atoi(arguments[2]) : 100;
  if (count == 5) rows = strtoul(arguments[3], NULL, 10), columns = strtoul(arguments[4], NULL, 10);
  if (count < 2 || count == 4 || count > 5 || steps < 1 || rows - 1 >= 1 << 20 || columns - 1 >= 1 << 24) {
    fail("usage: halo ADDRESS [STEPS [ROWS COLUMNS]], with positive numbers");
  }

  const size_t size = 2 * (rows + 2) * columns * sizeof(double);
  if (!(grids = calloc(size, 1))) fail("there is no memory for the grids");
  for (size_t row = 1; row <= rows; row++) {
    for (size_t x = 0; x < columns; x++) row_at(0, row)[x] = wave(row, x);
  }
  check(verbus_region_new(grids, size, &region));
  check(verbus_node_new(arguments[1], &node));
  verbus_node *dialler = meet_neighbours(node);

  int peers[2] = {0, 0};
  check(verbus_node_stats(node, count_peer, peers));
  const double start = MPI_Wtime();
  for (int step = 0; step < steps; step++) exchange_halos(step % 2), diffuse(step % 2);
  const double seconds = MPI_Wtime() - start;

  // Once the tokens are revoked and the region is released, no peer or device can touch the grids.
  for (int side = ABOVE; side <= BELOW; side++) verbus_free(sides[side].exposures[0]), verbus_free(sides[side].exposures[1]);
  check(verbus_region_release(region, TIMEOUT_NS));
  const double damping = pow((1 + 2 * cos(row_phase()) + 2 * cos(column_phase())) / 5, steps);
  int wrong = 0;
  for (size_t row = 1; row <= rows; row++) {
    for (size_t x = 0; x < columns; x++) wrong |= !(fabs(row_at(steps % 2, row)[x] - damping * wave(row, x)) < 1e-10);
  }
  free(grids);

  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, peers, 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) {
    printf("%d of %d ranks have the known answer after %d steps of %.0f us\n", ranks - wrong, ranks, steps, seconds * 1e6 / steps);
    printf("%d connections use shared memory, and %d the network\n", peers[0], peers[1]);
  }
  verbus_free(set), verbus_free(sides[ABOVE].remote), verbus_free(sides[BELOW].remote);
  verbus_free(client), verbus_free(server), verbus_free(dialler), verbus_free(node);
  MPI_Finalize();
  return wrong != 0;
}
