// What every kernel for `sample` must do alike.
#pragma once

DEVICE bool is_finite(float x) { return fabsf(x) <= FLT_MAX; }

// Whether a token can be chosen under a temperature, top-k, top-p, min-p and repetition penalty.
DEVICE bool options_hold(float temperature, float top_k, float top_p, float min_p, float penalty) {
    bool finite =
        is_finite(temperature) && is_finite(top_k) && is_finite(top_p) && is_finite(min_p) && is_finite(penalty);
    return finite && temperature >= 0 && min_p <= 1 && penalty > 0;
}

// MurmurHash3's finaliser.
DEVICE uint mixed(uint bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}
