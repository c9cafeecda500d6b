/* Calls the two models of test_c_shapes.py, as C and as C++. */
#include <assert.h>
#include <pthread.h>

#include "net.h"
#include "cut.h"

static net_model *net;
static cut_model *cut;

static void set(stridewise_shape *shapes, int64_t rows, int64_t columns) {
    shapes[0].rank = 2, shapes[0].sizes[0] = rows, shapes[0].sizes[1] = 4;
    shapes[1].rank = 1, shapes[1].sizes[0] = columns;
}

static void refused(int64_t rows, int64_t columns, const char *part) {
    stridewise_shape in[2], out[2];
    float one = 0;
    const void *inputs[] = {&one, &one};
    void *outputs[] = {&one, &one};
    const char *rule = 0, *again = 0;
    set(in, rows, columns);
    assert(net_output_shapes(net, in, out, &rule) == STRIDEWISE_SHAPE && strstr(rule, part));
    assert(net_output_shapes(net, in, out, 0) == STRIDEWISE_SHAPE);
    assert(net_run_shapes(net, in, inputs, outputs) == STRIDEWISE_SHAPE);
    assert(net_run_allocating(net, in, inputs, out, outputs, &again) == STRIDEWISE_SHAPE && !strcmp(rule, again));
    assert(!outputs[0] && !outputs[1] && one == 0);
}

/* The first output is the sum of a row of x, times y. The second has the sums of y's neighbours. */
static void check_net(int rows, int columns) {
    float x[4 * 64], y[64], products[64 * 64 + 1], pairs[64];
    stridewise_shape in[2], out[2];
    const void *inputs[] = {rows ? x : 0, y};
    void *outputs[] = {rows ? products : 0, pairs}, *owned[2];
    const char *rule = 0;
    for (int i = 0; i < 4 * rows; i++) x[i] = (float)(i / 4 + columns);
    for (int i = 0; i < columns; i++) y[i] = (float)(i + rows);
    set(in, rows, columns);
    assert(net_output_shapes(net, in, out, &rule) == STRIDEWISE_OK && !*rule);
    assert(out[0].rank == 2 && out[0].sizes[0] == rows && out[0].sizes[1] == columns);
    assert(out[1].rank == 1 && out[1].sizes[0] == columns - 1);
    products[rows * columns] = pairs[columns - 1] = -1;
    assert(net_run_shapes(net, in, inputs, outputs) == STRIDEWISE_OK);
    assert(products[rows * columns] == -1 && pairs[columns - 1] == -1);
    for (int i = 0; i < rows * columns; i++) assert(products[i] == 4 * x[i / columns * 4] * y[i % columns]);
    for (int i = 0; i < columns - 1; i++) assert(pairs[i] == y[i] + y[i + 1]);
    assert(net_run_allocating(net, in, inputs, out, owned, 0) == STRIDEWISE_OK);
    assert(!memcmp(owned[0], products, 4 * rows * columns) && !memcmp(owned[1], pairs, 4 * (columns - 1)));
    free(owned[0]), free(owned[1]);
}

/* The outputs are twice the first `count` numbers of x, all of them negated, and a random number, which is returned. */
static int64_t check_cut(int length, int64_t count) {
    float x[64];
    stridewise_shape in[2], out[3];
    const void *inputs[] = {x, &count};
    void *outputs[] = {x, x, x};
    const char *rule = 0;
    for (int i = 0; i < length; i++) x[i] = (float)(i + length);
    in[0].rank = 1, in[0].sizes[0] = length, in[1].rank = 0;
    assert(cut_output_shapes(cut, in, out, 0) == STRIDEWISE_OK && out[0].sizes[0] == -1 && out[1].sizes[0] == length);
    assert(cut_run_shapes(cut, in, inputs, outputs) == STRIDEWISE_ARGUMENT);
    stridewise_status status = cut_run_allocating(cut, in, inputs, out, outputs, &rule);
    if (count < 0 || count > length) {
        assert(status == STRIDEWISE_SHAPE && *rule && !outputs[0] && !outputs[1] && !outputs[2]);
        return 0;
    }
    assert(status == STRIDEWISE_OK && !*rule && out[0].rank == 1 && out[0].sizes[0] == count && out[2].rank == 0);
    for (int i = 0; i < count; i++) assert(((float *)outputs[0])[i] == 2 * x[i]);
    for (int i = 0; i < length; i++) assert(((float *)outputs[1])[i] == -x[i]);
    int64_t drawn = *(int64_t *)outputs[2];
    for (int i = 0; i < 3; i++) free(outputs[i]);
    return drawn;
}

static void *stream(void *first) {
    for (int n = *(int *)first; n < 400; n += 4) check_net(n * 7 % 65, 2 + n * 11 % 63), check_cut(n % 64, n % 23);
    return 0;
}

static void check_null_pointers(void) {
    float numbers[8] = {0};
    stridewise_shape in[2], out[2];
    const void *inputs[] = {numbers, numbers}, *no_input[] = {numbers, 0};
    void *outputs[] = {numbers + 4, numbers + 6}, *no_output[] = {0, numbers}, *owned[2];
    const char *rule = 0;
    set(in, 1, 2);
    assert(net_output_shapes(0, in, out, &rule) == STRIDEWISE_ARGUMENT && !*rule);
    assert(net_output_shapes(net, 0, out, 0) == STRIDEWISE_ARGUMENT);
    assert(net_output_shapes(net, in, 0, 0) == STRIDEWISE_ARGUMENT);
    assert(net_run_shapes(0, in, inputs, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run_shapes(net, 0, inputs, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run_shapes(net, in, 0, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run_shapes(net, in, inputs, 0) == STRIDEWISE_ARGUMENT);
    assert(net_run_shapes(net, in, no_input, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run_shapes(net, in, inputs, no_output) == STRIDEWISE_ARGUMENT);
    assert(net_run_allocating(0, in, inputs, out, owned, 0) == STRIDEWISE_ARGUMENT);
    assert(net_run_allocating(net, 0, inputs, out, owned, 0) == STRIDEWISE_ARGUMENT);
    assert(net_run_allocating(net, in, inputs, 0, owned, 0) == STRIDEWISE_ARGUMENT);
    assert(net_run_allocating(net, in, inputs, out, 0, 0) == STRIDEWISE_ARGUMENT);
    assert(net_run_allocating(net, in, no_input, out, owned, 0) == STRIDEWISE_ARGUMENT && !owned[0] && !owned[1]);
    in[1].rank = 1000;
    assert(net_output_shapes(net, in, out, &rule) == STRIDEWISE_SHAPE && strstr(rule, "ranks"));
    assert(net_run_shapes(net, in, inputs, outputs) == STRIDEWISE_SHAPE);
    cut_seed(0, 1);
}

int main(int argc, char **argv) {
    assert(argc == 3 && net_OPEN && cut_OPEN && strstr(stridewise_status_text(STRIDEWISE_SHAPE), "shapes"));
    assert(net_create(argv[1], 2, &net) == STRIDEWISE_OK && cut_create(argv[2], 2, &cut) == STRIDEWISE_OK);
    check_null_pointers();
    refused(3, 1, "columns >= 2"), refused(-1, 2, "rows >= 0"), refused(INT64_C(1) << 32, 2, "rows <= 2147483647");
    refused(INT32_MAX, INT32_MAX, "2**62"), refused(INT64_MAX, 2, ""), refused(INT64_MIN, INT64_MIN, "");
    check_net(0, 2), check_net(1, 2), check_net(64, 64);
    check_cut(0, 0), check_cut(9, 9), check_cut(9, 10), check_cut(9, -1), check_cut(9, INT64_MAX);

    /* A program also runs as a fixed one does, at the shapes that its ports have. */
    float x[4 * 3] = {1, 1}, y[5] = {3}, products[3 * 5], pairs[4];
    const void *inputs[] = {x, y};
    void *outputs[] = {products, pairs};
    assert(net_ports(0)[2].bytes == sizeof products && net_run(net, 0, 1, inputs, outputs) == STRIDEWISE_OK);
    assert(products[0] == 6 && pairs[0] == 3);

    cut_seed(cut, 1);
    int64_t first = check_cut(3, 1), second = check_cut(3, 1);
    cut_seed(cut, 1);
    assert(first != second && check_cut(3, 1) == first);

    pthread_t threads[4];
    int starts[] = {0, 1, 2, 3};
    for (int i = 0; i < 4; i++) assert(!pthread_create(threads + i, 0, stream, starts + i));
    for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
    net_destroy(net), cut_destroy(cut);
    return 0;
}
