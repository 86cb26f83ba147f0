// std::numeric_limits, for integers, float and double.

template <typename T> struct numeric_limits {
    static constexpr bool is_integer = T(0.5) != 0.5;
    static constexpr bool is_signed = T(-1) < 0;
    static constexpr bool single = sizeof(T) == 4;
    DEVICE static constexpr T max() {
        if constexpr (is_integer)
            return ~0ULL >> (64 - 8 * sizeof(T) + is_signed);
        else
            return single ? FLT_MAX : DBL_MAX;
    }
    DEVICE static constexpr T lowest() { return is_signed ? -max() - is_integer : 0; }
    DEVICE static constexpr T min() {
        if constexpr (is_integer)
            return lowest();
        else
            return single ? FLT_MIN : DBL_MIN;
    }
    DEVICE static constexpr T epsilon() { return is_integer ? 0 : single ? FLT_EPSILON : DBL_EPSILON; }
    DEVICE static constexpr T infinity() { return is_integer ? 0 : INFINITY; }
    DEVICE static constexpr T quiet_NaN() { return is_integer ? 0 : NAN; }
};
