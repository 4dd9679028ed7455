/* The first two steps of a port in C: the embedding, and the first layer's norm.
 *
 *     cc -std=c99 norm_port.c -lm -o norm_port
 *     mkdir out
 *     ./norm_port golden.safetensors model/model.safetensors out
 *     refzoo compare golden.safetensors out
 */
#include <math.h>

#include "refzoo.h"

#define EPSILON 1e-6f

static void check(const char *error, const char *subject) {
    if (!error) return;
    fprintf(stderr, "%s: %s\n", subject, error);
    exit(1);
}

static refzoo_tensor find(const refzoo_file *file, const char *name, const char *dtype, int rank) {
    refzoo_tensor tensor;
    check(refzoo_find(file, name, &tensor), name);
    if (strcmp(tensor.dtype, dtype) != 0) check("this port does not read its dtype", name);
    if (tensor.rank != rank || tensor.count == 0) check("its shape is wrong", name);
    return tensor;
}

static void rms_norm(float *row, const float *weight, size_t width) {
    float squares = 0;
    for (size_t i = 0; i < width; i++) squares += row[i] * row[i];
    float scale = 1 / sqrtf(squares / (float)width + EPSILON);
    for (size_t i = 0; i < width; i++) row[i] *= scale * weight[i];
}

int main(int argc, char **argv) {
    if (argc != 4) check("norm_port GOLDEN WEIGHTS OUT_FOLDER", "usage");
    const char *out = argv[3];
    refzoo_file golden, weights;
    check(refzoo_open(&golden, argv[1]), argv[1]);
    check(refzoo_open(&weights, argv[2]), argv[2]);

    refzoo_tensor ids = find(&golden, "input.prompt_ids", "I32", 1);
    refzoo_tensor embedding = find(&weights, "model.embed_tokens.weight", "F32", 2);
    refzoo_tensor norm = find(&weights, "model.layers.0.input_layernorm.weight", "F32", 1);
    size_t tokens = ids.count;
    size_t width = embedding.shape[1];
    size_t shape[] = {tokens, width};
    if (norm.count != width) check("the norm and the embedding differ in width", argv[2]);
    float *x = calloc(tokens, width * sizeof *x);
    if (!x) check("out of memory", argv[0]);

    for (size_t t = 0; t < tokens; t++) {
        size_t id = (size_t)((const int32_t *)ids.data)[t];
        if (id >= embedding.shape[0]) check("a token is not in the vocabulary", argv[1]);
        memcpy(x + t * width, (const float *)embedding.data + id * width, width * sizeof *x);
    }
    check(refzoo_write(out, "F32", x, 2, shape, "model.embed_tokens"), out);

    for (size_t t = 0; t < tokens; t++) rms_norm(x + t * width, norm.data, width);
    check(refzoo_write(out, "F32", x, 2, shape, "model.layers.%d.input_layernorm", 0), out);

    free(x);
    refzoo_close(&weights);
    refzoo_close(&golden);
    return 0;
}
