/* Runs a saved model on raw tensors: the inputs come from stdin one after another, and the outputs go to stdout.

       stridewise export resnet18 --pretrained --batch 1 -o net.stridewise
       cc -I. examples/run_saved.c net.o -lm -pthread -o run_saved
       ./run_saved net.stridewise 1 < image.bin > logits.bin
*/
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static int fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    return 1;
}

int main(int argc, char **argv) {
    int64_t batch = argc == 3 ? atoll(argv[2]) : 0;
    if (batch < 1) return fail("usage", "run_saved FILE BATCH < inputs > outputs");

    net_model *model;
    stridewise_status status = net_create(argv[1], 0, &model);
    if (status != STRIDEWISE_OK) return fail(argv[1], stridewise_status_text(status));

    const stridewise_port *ports = net_ports(0);
    void *tensors[net_INPUTS + net_OUTPUTS];
    for (int i = 0; i < net_INPUTS + net_OUTPUTS; i++) {
        tensors[i] = calloc(batch, ports[i].bytes);
        if (!tensors[i]) return fail(ports[i].name, "out of memory");
        if (i < net_INPUTS && fread(tensors[i], ports[i].bytes, batch, stdin) != (size_t)batch)
            return fail(ports[i].name, "stdin ends too early");
    }

    status = net_run(model, 0, batch, (const void *const *)tensors, tensors + net_INPUTS);
    if (status != STRIDEWISE_OK) return fail("run", stridewise_status_text(status));

    for (int i = 0; i < net_INPUTS + net_OUTPUTS; i++) {
        if (i >= net_INPUTS) fwrite(tensors[i], ports[i].bytes, batch, stdout);
        free(tensors[i]);
    }
    net_destroy(model);
    return 0;
}
