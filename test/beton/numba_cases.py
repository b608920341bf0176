"""Expressions on `u = [220, 3]` of uint8, with what Numba 0.68 gives for them."""

import numpy as np

TABLE = np.array([200, 100], np.uint8)

CASES = [
    (lambda u: np.clip(u + 60, 0, 255), [255, 63], "i8"),
    (lambda u: np.maximum(u - 60, 0), [160, 0], "i8"),
    (lambda u: 2 * u[::-1].copy(), [6, 440], "i8"),
    (lambda u: u**2, [48400, 9], "i8"),
    (lambda u: (u + u) ** 2, [193600, 36], "i8"),
    (lambda u: u << 4, [3520, 48], "i8"),
    (lambda u: u + 1000, [1220, 1003], "i8"),
    (lambda u: u + np.uint8(60), [24, 63], "u1"),
    (lambda u: u + u, [184, 6], "u1"),
    (lambda u: (u + u) // 2, [220, 3], "i8"),
    (lambda u: (u + u) * 0.5, [220, 3], "f8"),
    (lambda u: (u * u + u) > 300, [True, False], "?"),
    (lambda u: (u - u[::-1]) // 7, [31, -31], "i8"),
    (lambda u: np.minimum(u + u, 255), [255, 6], "i8"),
    (lambda u: np.clip(u + u, 0, 255), [184, 6], "u1"),
    (lambda u: np.abs(u - u[::-1]), [217, 39], "u1"),
    (lambda u: np.where(u > 5, u, 300), [220, 300], "i8"),
    (lambda u: np.concatenate((u, u))[1:3] + 60, [63, 280], "i8"),
    (lambda u: np.sqrt(u // u), [1, 1], "f4"),
    (lambda u: np.array([u[0] + 60, u[1] - 60]), [280, -57], "i8"),
    (lambda u: np.array([u.max() * 2, np.max(u) + 60]), [440, 280], "i8"),
    (lambda u: np.array([each * 2 for each in u]), [440, 6], "i8"),
    (lambda u: np.full(2, 200, np.uint8) + 60, [260, 260], "i8"),
    (lambda u: TABLE + 60, [260, 160], "i8"),
]


def named(u):
    total = u + u
    return total // 2


def stored(u):
    u[:] = u + 60
    u[1] = u[0] - 25
    return u


CASES += [(named, [92, 3], "i8"), (stored, [24, 255], "u1")]
