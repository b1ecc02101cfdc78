import hashlib

from videodit.core.seeding import Slot, derive_seed


def test_seeds_follow_the_documented_hash_that_saved_runs_rely_on():
    digest = hashlib.blake2b(b"7\x00sigma\x0012\x003", digest_size=8).digest()
    assert derive_seed(7, "sigma", 12, 3) == int.from_bytes(digest, "little") // 2


def test_seed_step_slot_and_purpose_each_change_the_draw():
    slots = [Slot(0, 1, 0), Slot(1, 1, 0), Slot(0, 2, 0), Slot(0, 1, 1), Slot(0, 11, 0)]
    assert len({slot.uniform(purpose) for slot in slots for purpose in "ab"}) == 10
