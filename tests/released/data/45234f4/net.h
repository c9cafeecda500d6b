/* Written by stridewise export. */
#ifndef STRIDEWISE_MODEL_net_H
#define STRIDEWISE_MODEL_net_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef STRIDEWISE_TYPES_1
#define STRIDEWISE_TYPES_1

typedef enum {
    STRIDEWISE_OK = 0,
    STRIDEWISE_ARGUMENT = 1,
    STRIDEWISE_UNREADABLE = 2,
    STRIDEWISE_DAMAGED = 3,
    STRIDEWISE_NO_TARGET = 4,
    STRIDEWISE_NO_MEMORY = 5,
    STRIDEWISE_BAD_INDEX = 6
} stridewise_status;

static inline const char *stridewise_status_text(stridewise_status status) {
    switch (status) {
    case STRIDEWISE_OK: return "no error";
    case STRIDEWISE_ARGUMENT: return "a null pointer, or a program, batch or thread count that the model does not take";
    case STRIDEWISE_UNREADABLE: return "the saved file cannot be opened or read";
    case STRIDEWISE_DAMAGED: return "the saved file is damaged, or does not hold this object's weights";
    case STRIDEWISE_NO_TARGET: return "the object has no target for this processor";
    case STRIDEWISE_NO_MEMORY: return "out of memory";
    case STRIDEWISE_BAD_INDEX: return "an index of an embedding or a gather is outside its table";
    }
    return "an unknown status";
}

/* An input or an output: dense and row-major. In a batched model the shape and the bytes are those of one sample. */
typedef struct {
    const char *name;  /* UTF-8 */
    const char *dtype; /* as NumPy spells it */
    int64_t bytes;
    int64_t rank;
    const int64_t *shape;
} stridewise_port;

#endif

/* There is a program for each set of shapes. A batched model takes any number of samples. */
enum { net_PROGRAMS = 1, net_INPUTS = 2, net_OUTPUTS = 2, net_BATCHED = 1 };

/* A program's inputs, and then its outputs. */
static inline const stridewise_port *net_ports(int64_t program) {
    static const int64_t sizes[] = {32, 24, 24, 32, 24, 24, 3};
    static const stridewise_port ports[] = {
        {"image", "float32", 73728, 3, sizes + 0},
        {"label", "int64", 8, 0, sizes + 3},
        {"features", "float32", 73728, 3, sizes + 3},
        {"logits", "float32", 12, 1, sizes + 6},
    };
    return program >= 0 && program < net_PROGRAMS ? ports + program * (net_INPUTS + net_OUTPUTS) : 0;
}

typedef struct net_model net_model;

/* Read and pack the weights of the saved file that was written with this header. With 0 threads, the model uses the
   CPUs that the affinity mask and the container's quota allow. */
stridewise_status net_create(const char *path, int64_t threads, net_model **model);

/* Fill the outputs, which must overlap neither each other nor the inputs. `batch` is 1 unless the model is batched.
   Several threads may run one model at once. */
stridewise_status net_run(
    net_model *model, int64_t program, int64_t batch, const void *const *inputs, void *const *outputs);

/* Free the memory and end the threads. No call may be running. A null pointer is ignored. */
void net_destroy(net_model *model);

#ifdef __cplusplus
}
#endif

#endif
