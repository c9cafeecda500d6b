/* Runs a saved model on raw tensors: the inputs come from stdin one after another, and the outputs go to stdout.

       stridewise export resnet18 --pretrained --batch 1 -o net.stridewise
       cc -I. examples/run_saved.c net.o -lm -pthread -o run_saved
       ./run_saved net.stridewise 1 < image.bin > logits.bin

   A model with open sizes takes the shape of each input in place of the batch. Its outputs' shapes go to stderr.

       stridewise export resnet18 --pretrained --dim batch=1: --dim height=1: --dim width=1: -o net.stridewise
       cc -I. examples/run_saved.c net.o -lm -pthread -o run_saved
       ./run_saved net.stridewise 2x3x480x640 < images.bin > logits.bin
*/
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "net.h"

static int fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    return 1;
}

/* Null if memory or stdin runs out. */
static void *read_tensor(size_t count, size_t bytes) {
    void *tensor = calloc(count ? count : 1, bytes ? bytes : 1);
    if (tensor && (!bytes || fread(tensor, bytes, count, stdin) == count)) return tensor;
    free(tensor);
    return 0;
}

#if net_OPEN

/* Such as "2x3x224x224", or "" for one number. */
static int parse_shape(char *text, stridewise_shape *shape) {
    for (shape->rank = 0; *text && shape->rank < 32; text += *text == 'x') {
        char *start = text;
        shape->sizes[shape->rank++] = strtoll(start, &text, 10);
        if (text == start) return 0;
    }
    return !*text;
}

static size_t count_of(const stridewise_shape *shape) {
    size_t count = 1;
    for (int dim = 0; dim < shape->rank; dim++) count *= shape->sizes[dim];
    return count;
}

/* A dtype's name ends in its number of bits, unless it is "bool". */
static size_t width_of(const stridewise_port *port) {
    const char *bits = strpbrk(port->dtype, "123456789");
    return bits ? atoi(bits) / 8 : 1;
}

static int run(net_model *model, int argc, char **argv) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    const stridewise_port *ports = net_ports(0);
    stridewise_shape shapes[net_INPUTS + net_OUTPUTS];
    void *tensors[net_INPUTS + net_OUTPUTS] = {0};
    const char *rule;
    for (int i = 0; i < net_INPUTS; i++)
        if (argc != net_INPUTS || !parse_shape(argv[i], shapes + i))
            return fail("usage", "run_saved FILE SHAPE... < inputs > outputs");

    /* With these shapes, a caller can also allocate the outputs itself, and call net_run_shapes. */
    stridewise_status status = net_output_shapes(model, shapes, shapes + net_INPUTS, &rule);
    for (int i = 0; status == STRIDEWISE_OK && i < net_INPUTS; i++)
        if (!(tensors[i] = read_tensor(count_of(shapes + i), width_of(ports + i))))
            return fail(ports[i].name, "stdin ends too early, or memory has run out");

    const void *const *inputs = (const void *const *)tensors;
    if (status == STRIDEWISE_OK)
        status = net_run_allocating(model, shapes, inputs, shapes + net_INPUTS, tensors + net_INPUTS, &rule);
    if (status == STRIDEWISE_SHAPE) return fail("the model needs", rule);
    if (status != STRIDEWISE_OK) return fail("run", stridewise_status_text(status));

    for (int i = net_INPUTS; i < net_INPUTS + net_OUTPUTS; i++) {
        for (int dim = 0; dim < shapes[i].rank; dim++)
            fprintf(stderr, dim ? "x%lld" : "%lld", (long long)shapes[i].sizes[dim]);
        fputc('\n', stderr);
        fwrite(tensors[i], width_of(ports + i), count_of(shapes + i), stdout);
    }
    for (int i = 0; i < net_INPUTS + net_OUTPUTS; i++) free(tensors[i]);
    return 0;
}

#else

static int run(net_model *model, int argc, char **argv) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    int64_t batch = argc == 1 ? atoll(argv[0]) : 0;
    if (batch < 1) return fail("usage", "run_saved FILE BATCH < inputs > outputs");

    const stridewise_port *ports = net_ports(0);
    void *tensors[net_INPUTS + net_OUTPUTS];
    for (int i = 0; i < net_INPUTS + net_OUTPUTS; i++) {
        tensors[i] = i < net_INPUTS ? read_tensor(batch, ports[i].bytes) : calloc(batch, ports[i].bytes);
        if (!tensors[i]) return fail(ports[i].name, "stdin ends too early, or memory has run out");
    }

    stridewise_status status = net_run(model, 0, batch, (const void *const *)tensors, tensors + net_INPUTS);
    if (status != STRIDEWISE_OK) return fail("run", stridewise_status_text(status));

    for (int i = 0; i < net_INPUTS + net_OUTPUTS; i++) {
        if (i >= net_INPUTS) fwrite(tensors[i], ports[i].bytes, batch, stdout);
        free(tensors[i]);
    }
    return 0;
}

#endif

int main(int argc, char **argv) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    if (argc < 2) return fail("usage", "run_saved FILE BATCH, or run_saved FILE SHAPE...");
    net_model *model;
    stridewise_status status = net_create(argv[1], 0, &model);
    if (status != STRIDEWISE_OK) return fail(argv[1], stridewise_status_text(status));
    int result = run(model, argc - 2, argv + 2);
    net_destroy(model);
    return result;
}
