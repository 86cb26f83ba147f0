// From an inverted index, whose postings are `terms` (ascending) and `owners`, to a bit for each row that a filter
// keeps.

// Sets marks[clause, row] for each posting of a wanted term. `parts` blocks share a term of wanted [clauses, choices].
KERNEL void mark_rows(GLOBAL const int64_t* terms, GLOBAL const int* owners, int64_t postings,
                      GLOBAL const int64_t* wanted, int choices, int parts, int64_t rows, int64_t pitch,
                      GLOBAL uint8_t* marks) {
    int which = blockIdx.x / parts;
    int64_t term = wanted[which], low = 0, high = postings;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (terms[middle] < term)
            low = middle + 1;
        else
            high = middle;
    }
    int64_t first = low + blockIdx.x % parts * blockDim.x + threadIdx.x;
    for (int64_t i = first; i < postings && terms[i] == term; i += parts * blockDim.x)
        if (owners[i] >= 0 && owners[i] < rows) marks[which / choices * pitch + owners[i]] = 1;
}

// A thread makes one byte of `out`, from the marks of eight rows in each clause, which it reads as one word.
KERNEL void pack_marks(GLOBAL const uint64_t* marks, int clauses, int64_t bytes, OPTIONAL GLOBAL const uint8_t* allowed,
                       GLOBAL uint8_t* out) {
    int64_t i = thread_index();
    if (i >= bytes) return;
    uint64_t in_all = marks[i];
    for (int clause = 1; clause < clauses; clause++) in_all &= marks[clause * bytes + i];
    uint bits = (in_all * 0x0102040810204080ul) >> 56; // moves the low bit of byte j to bit 56 + j
    out[i] = allowed ? bits & allowed[i] : bits;
}
