#include "config/base/heap.h"

#include <criterion/criterion.h>

#include "config/base/memory.h"

Test(heap, gives_up_its_nodes_in_order_after_removals_and_updates) {
    HeapNode nodes[300];
    Heap heap = {0};
    for (size_t i = 0; i < COUNT_OF(nodes); i++) {
        nodes[i] = (HeapNode){.key = (double)(i * 37 % 50), .tie = (double)i};
        heap_insert(&heap, &nodes[i]);
    }
    for (size_t i = 0; i < COUNT_OF(nodes); i += 3) {
        heap_remove(&heap, &nodes[i]);
        cr_assert_not(heap_contains(&heap, &nodes[i]));
        nodes[i + 1].key = (double)(i * 11 % 50);
        heap_update(&heap, &nodes[i + 1], true);
        heap_update(&heap, &nodes[i + 2], false);
        cr_assert_not(heap_contains(&heap, &nodes[i + 2]));
        heap_update(&heap, &nodes[i + 2], true);
    }
    HeapNode previous = {.key = -1};
    for (int i = 0; i < 200; i++) {
        HeapNode *node = heap_first(&heap);
        cr_assert(node->key > previous.key ||
                  (node->key == previous.key && node->tie > previous.tie));
        previous = *node;
        heap_remove(&heap, node);
    }
    cr_assert_null(heap_first(&heap));
    heap_free(&heap);
}
