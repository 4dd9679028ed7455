/* Reads a golden, or any safetensors file, and writes a candidate for `refzoo compare`.
 *
 * This is C99 and C++, for a little-endian machine. Each function that can fail returns NULL, or else its error.
 * Tensor names are matched byte for byte, so a name with a JSON escape in it is not found.
 */
#ifndef REFZOO_H
#define REFZOO_H

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REFZOO_MAX_RANK 8

typedef struct {
    char *header; /* The JSON, with a zero after it, at which every scan stops. */
    char *data;
    size_t data_bytes;
} refzoo_file;

typedef struct {
    char dtype[8]; /* "F32", "I32", "BF16" and so on */
    int rank;
    size_t shape[REFZOO_MAX_RANK];
    size_t count;     /* of values */
    const void *data; /* Row-major and aligned. It lasts until the file is closed. */
} refzoo_tensor;

static inline const char *refzoo_skip_space_(const char *at) { return at + strspn(at, " \t\r\n"); }

/* The value of a key in the JSON object at `at`, or NULL.
 * A plain search would not do: the metadata repeats the tensors' names, and has a "dtype" of its own. */
static inline const char *refzoo_member_(const char *at, const char *key) {
    size_t depth = 0;
    if (!at || *at != '{') return NULL;
    for (; *at; at++) {
        if (*at == '{') depth++;
        if (*at == '}' && --depth == 0) return NULL;
        if (*at != '"') continue;
        const char *text = ++at;
        while (*at && *at != '"') at += at[0] == '\\' && at[1] ? 2 : 1;
        if (!*at) return NULL;
        const char *next = refzoo_skip_space_(at + 1);
        int matches = (size_t)(at - text) == strlen(key) && memcmp(text, key, strlen(key)) == 0;
        if (matches && depth == 1 && *next == ':') return refzoo_skip_space_(next + 1);
    }
    return NULL;
}

/* Reads a JSON list of up to `most` sizes. Returns how many it has, or -1. */
static inline int refzoo_sizes_(const char *at, size_t *sizes, int most) {
    int count = 0;
    if (!at || *at != '[') return -1;
    for (at = refzoo_skip_space_(at + 1); *at != ']'; count++) {
        if (count == most || *at < '0' || *at > '9') return -1;
        for (sizes[count] = 0; *at >= '0' && *at <= '9'; at++) {
            if (sizes[count] >= SIZE_MAX / 10) return -1;
            sizes[count] = sizes[count] * 10 + (size_t)(*at - '0');
        }
        at = refzoo_skip_space_(at);
        if (*at == ',') at = refzoo_skip_space_(at + 1);
    }
    return count;
}

/* The bytes of one value, or 0. Every dtype but BOOL has its bits in its name. */
static inline size_t refzoo_value_bytes_(const char *dtype) {
    return strcmp(dtype, "BOOL") == 0 ? 1 : strtoul(dtype + strcspn(dtype, "123456789"), NULL, 10) / 8;
}

/* Whether any tensor ends past the file's end. A copy of this key in the metadata is escaped, and does not match. */
static inline int refzoo_is_cut_(const refzoo_file *file) {
    const char *key = "\"data_offsets\"";
    size_t span[2];
    for (const char *at = strstr(file->header, key); at; at = strstr(at + 1, key))
        if (refzoo_sizes_(strchr(at, '['), span, 2) == 2 && span[1] > file->data_bytes) return 1;
    return 0;
}

static inline void refzoo_close(refzoo_file *file) {
    free(file->header);
    free(file->data);
    memset(file, 0, sizeof *file);
}

static inline const char *refzoo_read_(refzoo_file *file, FILE *stream) {
    long size = fseek(stream, 0, SEEK_END) == 0 ? ftell(stream) : -1;
    uint64_t length;
    rewind(stream);
    if (size < 8 || fread(&length, 8, 1, stream) != 1 || length > (uint64_t)size - 8)
        return "the file is cut short, or is not safetensors";
    file->data_bytes = (size_t)size - 8 - (size_t)length;
    file->header = (char *)calloc((size_t)length + 1, 1);
    file->data = (char *)malloc(file->data_bytes + 1);
    if (!file->header || !file->data) return "out of memory";
    if (fread(file->header, 1, (size_t)length, stream) != length) return "cannot read the file";
    if (fread(file->data, 1, file->data_bytes, stream) != file->data_bytes) return "cannot read the file";
    if (file->header[0] != '{') return "the file is not safetensors";
    return refzoo_is_cut_(file) ? "the file is cut short" : NULL;
}

/* Reads the whole file into memory. After an error there is nothing to close. */
static inline const char *refzoo_open(refzoo_file *file, const char *path) {
    memset(file, 0, sizeof *file);
    FILE *stream = fopen(path, "rb");
    if (!stream) return "cannot open the file";
    const char *error = refzoo_read_(file, stream);
    fclose(stream);
    if (error) refzoo_close(file);
    return error;
}

static inline const char *refzoo_find(const refzoo_file *file, const char *name, refzoo_tensor *tensor) {
    const char *malformed = "the tensor's entry is malformed";
    memset(tensor, 0, sizeof *tensor);
    const char *entry = refzoo_member_(file->header, name);
    if (!entry) return "there is no such tensor";
    const char *dtype = refzoo_member_(entry, "dtype");
    if (!dtype || sscanf(dtype, "\"%7[^\"]", tensor->dtype) != 1) return malformed;
    tensor->rank = refzoo_sizes_(refzoo_member_(entry, "shape"), tensor->shape, REFZOO_MAX_RANK);
    size_t span[2];
    if (tensor->rank < 0 || refzoo_sizes_(refzoo_member_(entry, "data_offsets"), span, 2) != 2) return malformed;
    if (span[0] > span[1] || span[1] > file->data_bytes) return malformed;
    tensor->count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] && tensor->count > SIZE_MAX / tensor->shape[axis]) return malformed;
        tensor->count *= tensor->shape[axis];
    }
    size_t value_bytes = refzoo_value_bytes_(tensor->dtype);
    if (!value_bytes || span[0] % value_bytes || span[1] % value_bytes) return malformed;
    if ((span[1] - span[0]) / value_bytes != tensor->count) return malformed;
    tensor->data = file->data + span[0];
    return NULL;
}

/* Writes `<folder>/<key>.npy`, in a folder that exists. `dtype` is "F32" or "I32", and `key` is a format of printf's:
 *     refzoo_write("out", "F32", x, 2, shape, "step.%d.model.layers.%d", step, layer);
 */
static inline const char *refzoo_write(const char *folder, const char *dtype, const void *data, int rank,
                                       const size_t *shape, const char *key, ...) {
    int is_float = strcmp(dtype, "F32") == 0;
    if (!is_float && strcmp(dtype, "I32") != 0) return "the dtype must be F32 or I32";
    if (rank < 0 || rank > REFZOO_MAX_RANK) return "the rank is out of range";

    char name[256];
    va_list arguments;
    va_start(arguments, key);
    size_t name_length = (size_t)vsnprintf(name, sizeof name, key, arguments);
    va_end(arguments);
    if (name_length >= sizeof name) return "the key is too long";
    char path[4096];
    if ((size_t)snprintf(path, sizeof path, "%s/%s.npy", folder, name) >= sizeof path) return "the path is too long";
    FILE *stream = fopen(path, "wb");
    if (!stream) return "cannot create the file";

    /* The header always takes 256 bytes: these 10, and then 246 (0xf6) of text, which is enough for any shape. */
    fwrite("\x93NUMPY\x01\x00\xf6\x00", 1, 10, stream);
    int used = fprintf(stream, "{'descr': '<%s', 'fortran_order': False, 'shape': (", is_float ? "f4" : "i4");
    size_t count = 1;
    for (int axis = 0; axis < rank; axis++) {
        used += fprintf(stream, "%zu,", shape[axis]);
        count *= shape[axis];
    }
    fprintf(stream, "%-*s\n", 245 - used, ")}");
    if (count) fwrite(data, 4, count, stream);
    int failed = ferror(stream);
    return fclose(stream) != 0 || failed ? "cannot write the file" : NULL;
}

#endif
