// Which sequence a token belongs to, and in which slots its recurrent state lies.
#pragma once

#ifndef PAGE
#define PAGE 64
#endif

// A kernel takes convolution.py's `Sequences` as these parameters. `Sequences pass = SEQUENCES` gathers them.
#define SEQUENCES_PARAMETERS                                                                                           \
    const int *positions, int pages, int tokens, OPTIONAL const int *starts, int sequences, const int *sources,        \
        const int *targets, int slots
#define SEQUENCES {positions, starts, sources, targets, pages, tokens, sequences, slots}

struct Run {
    int sequence, first, end; // its tokens

    __device__ bool holds(int token) const { return token >= first && token < end; }
};

struct Sequences {
    const int *positions, *starts, *sources, *targets;
    int pages, tokens, sequences, slots;

    __device__ bool real(int token) const { return positions[token] >= 0 && positions[token] / PAGE < pages; }
    __device__ int checked(int slot) const { return slot >= 0 && slot < slots ? slot : -1; }
    __device__ int source(int sequence) const { return checked(sources[sequence]); }
    __device__ int target(int token) const {
        int slot = checked(targets[token]); // read beside the position, not after it
        return real(token) ? slot : -1;
    }

    __device__ Run run(int sequence) const {
        int first = starts ? 0 : sequence;
#pragma unroll 4
        for (int earlier = 0; starts && earlier <= sequence; earlier++) first = max(first, starts[earlier]);
        int end = starts ? max(first, starts[sequence + 1]) : sequence + 1;
        Run found = {sequence, min(first, tokens), min(end, tokens)};
        return found;
    }

    // -1 if it is padding.
    __device__ int sequence_of(int token) const {
        int sequence = starts ? -1 : token;
        while (starts && sequence < sequences && starts[sequence + 1] <= token) sequence++;
        return sequence < sequences && real(token) ? sequence : -1;
    }
};
