#include "config/base/heap.h"

#include <stdlib.h>

#include "config/base/memory.h"

bool heap_node_precedes(const HeapNode *left, const HeapNode *right) {
    return left->key != right->key ? left->key < right->key : left->tie < right->tie;
}

HeapNode *heap_first(const Heap *heap) {
    return heap->count > 0 ? heap->nodes[0] : NULL;
}

bool heap_contains(const Heap *heap, const HeapNode *node) {
    return node->place < heap->count && heap->nodes[node->place] == node;
}

static void put(Heap *heap, HeapNode *node, size_t place) {
    heap->nodes[place] = node;
    node->place = place;
}

// Finds `node` its place, starting from a hole at `place`.
static void settle(Heap *heap, HeapNode *node, size_t place) {
    HeapNode **nodes = heap->nodes;
    while (place > 0 && heap_node_precedes(node, nodes[(place - 1) / 2])) {
        put(heap, nodes[(place - 1) / 2], place);
        place = (place - 1) / 2;
    }
    for (size_t child = 2 * place + 1; child < heap->count; child = 2 * place + 1) {
        if (child + 1 < heap->count && heap_node_precedes(nodes[child + 1], nodes[child])) {
            child++;
        }
        if (!heap_node_precedes(nodes[child], node)) {
            break;
        }
        put(heap, nodes[child], place);
        place = child;
    }
    put(heap, node, place);
}

void heap_insert(Heap *heap, HeapNode *node) {
    MEMORY_APPEND(heap->nodes, heap->count, heap->capacity, node);
    settle(heap, node, heap->count - 1);
}

void heap_remove(Heap *heap, HeapNode *node) {
    HeapNode *last = heap->nodes[--heap->count];
    if (last != node) {
        settle(heap, last, node->place);
    }
}

void heap_update(Heap *heap, HeapNode *node, bool belongs) {
    if (heap_contains(heap, node)) {
        heap_remove(heap, node);
    }
    if (belongs) {
        heap_insert(heap, node);
    }
}

void heap_clear(Heap *heap) {
    heap->count = 0;
}

void heap_free(Heap *heap) {
    free(heap->nodes);
    *heap = (Heap){0};
}
