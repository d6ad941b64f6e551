#include "engine/text/grammar/masks.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/text/grammar/edges.h"

struct Findings {
    uint32_t *mask;
    DetourList exits;
    DetourList costly;
};

// A state, as the part that is walked from the trie's root and the part that is walked from exits.
typedef struct {
    Expression head;
    Expression tail;
    int32_t longest_detour; // That the head has room for.
} Split;

void masks_init(Masks *masks, const Lexicon *lexicon, Expressions *all) {
    *masks = (Masks){.walk = {.lexicon = lexicon, .all = all, .kinds = masks->kinds}};
    for (CharacterKind kind = 0; kind < KIND_OTHER; kind++) {
        masks->kinds[kind] = lexicon_spell_kind(all, kind);
    }
}

void masks_forget(Masks *masks) {
    for (size_t i = 0; i < masks->findings_capacity; i++) {
        Findings *findings = masks->findings[i];
        if (findings != NULL) {
            free(findings->mask);
            free(findings->exits.items);
            free(findings->costly.items);
            free(findings);
        }
    }
    free(masks->findings);
    free(masks->walk.exits.items);
    free(masks->walk.costly.items);
    masks->findings = NULL;
    masks->walk.exits = masks->walk.costly = (DetourList){0};
    masks->findings_capacity = masks->bytes = 0;
}

static DetourList copy_detours(Masks *masks, DetourList list) {
    masks->bytes += list.count * sizeof(Detour);
    return (DetourList){memory_copy(list.items, list.count, sizeof(Detour)), list.count,
                        list.count};
}

static void remember_walk(Masks *masks, Expression head) {
    size_t known = masks->findings_capacity;
    masks->findings =
        memory_grow(masks->findings, &masks->findings_capacity, head + 1, sizeof(Findings *));
    size_t added = (masks->findings_capacity - known) * sizeof(Findings *);
    memset(masks->findings + known, 0, added);
    const Walk *walk = &masks->walk;
    Findings *findings = masks->findings[head] = memory_allocate(1, sizeof *findings);
    findings->mask = memory_copy(walk->mask, walk->lexicon->mask_words, sizeof *walk->mask);
    findings->exits = copy_detours(masks, walk->exits);
    findings->costly = copy_detours(masks, walk->costly);
    masks->bytes += added + walk->lexicon->mask_words * sizeof *walk->mask;
}

static Split split(Expressions *all, Expression state) {
    Split parts = {state, EXPRESSION_EMPTY, INT32_MAX};
    Expression first = state;
    while (all->terms[first].kind == TERM_SEQUENCE) {
        first = all->terms[first].left;
    }
    Term term = all->terms[first];
    Expression unit = term.kind == TERM_WITHIN ? term.left : first;
    if (all->terms[unit].kind != TERM_UNIT && first != state) {
        return parts;
    }
    for (; parts.head != first; parts.head = all->terms[parts.head].left) {
        parts.tail = expression_then(all, all->terms[parts.head].right, parts.tail);
    }
    // Close to its limit, too many tokens would have to be taken out again.
    if (term.kind == TERM_WITHIN && term.right - term.shortest >= WALK_SMALL_DETOUR) {
        parts.head = unit;
        parts.longest_detour = term.right - term.shortest;
    }
    return parts;
}

static void allow_control_tokens(Expressions *all, Expression state, uint32_t *mask) {
    for (EdgeRange edges = edges_of(all, state); edges.first < edges.end; edges.first++) {
        Edge edge = all->edges.items[edges.first];
        for (; edge.high >= edge.low && edge.high >= EXPRESSION_FIRST_TOKEN; edge.high--) {
            lexicon_allow(mask, edge.high - EXPRESSION_FIRST_TOKEN);
        }
    }
}

void masks_find(Masks *masks, Expression state, int64_t work_limit, uint32_t *mask) {
    Walk *walk = &masks->walk;
    walk->mask = mask;
    walk->work_limit = work_limit;
    Split parts = split(walk->all, state);
    const Findings *known =
        (size_t)parts.head < masks->findings_capacity ? masks->findings[parts.head] : NULL;
    if (known != NULL) {
        memcpy(mask, known->mask, walk->lexicon->mask_words * sizeof *mask);
    } else {
        walk_from_root(walk, parts.head);
        if (walk->was_long && !walk->was_cut_short) {
            remember_walk(masks, parts.head);
        }
    }
    const DetourList *costly = known != NULL ? &known->costly : &walk->costly;
    for (size_t i = 0; i < costly->count; i++) {
        if (costly->items[i].characters > parts.longest_detour) {
            lexicon_forbid(mask, costly->items[i].id);
        }
    }
    // The walks below add to the walk's own lists, which nothing reads.
    const DetourList *exits = known != NULL ? &known->exits : &walk->exits;
    size_t exit_count = parts.tail != EXPRESSION_EMPTY ? exits->count : 0;
    for (size_t i = 0; i < exit_count; i++) {
        if (exits->items[i].characters <= parts.longest_detour) {
            walk_from_node(walk, exits->items[i].id, parts.tail);
        }
    }
    walk->exits.count = walk->costly.count = 0;
    allow_control_tokens(walk->all, state, mask);
}
