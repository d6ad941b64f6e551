// A priority queue of nodes that live inside their owners, so that any of them can be removed.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// The lowest `key` comes first, and among equal keys the lowest `tie`.
typedef struct {
    double key;
    double tie;
    size_t place; // The heap's own.
} HeapNode;

// `(Heap){0}` is empty.
typedef struct {
    HeapNode **nodes;
    size_t count;
    size_t capacity;
} Heap;

// The `type` whose `member` is `node`.
#define HEAP_OWNER(node, type, member) ((type *)(void *)((char *)(node)-offsetof(type, member)))

bool heap_node_precedes(const HeapNode *left, const HeapNode *right);

// NULL if the heap is empty.
HeapNode *heap_first(const Heap *heap);
bool heap_contains(const Heap *heap, const HeapNode *node);
void heap_insert(Heap *heap, HeapNode *node);
void heap_remove(Heap *heap, HeapNode *node);
// Inserts, moves or removes a node whose key may have changed.
void heap_update(Heap *heap, HeapNode *node, bool belongs);
void heap_clear(Heap *heap);
void heap_free(Heap *heap);
