//! Copies and compares a few bytes inline. For a subject, the call into `memcpy` or `memcmp` costs more than the work.
//!
//! Both cover a length with two pieces of a fixed size, one at each end, which may overlap.

#[inline(always)]
fn ends<const N: usize>(bytes: &[u8]) -> (&[u8; N], &[u8; N]) {
    bytes.first_chunk().zip(bytes.last_chunk()).expect("the caller checked the length")
}

/// Copies `from` to the start of `to`.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn by_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let (first, last) = ends::<N>(from);
        to[..N].copy_from_slice(first);
        to[from.len() - N..].copy_from_slice(last);
    }
    let to = &mut to[..from.len()];
    match from.len() {
        16..=32 => by_ends::<16>(to, from),
        8..16 => by_ends::<8>(to, from),
        4..8 => by_ends::<4>(to, from),
        _ => to.copy_from_slice(from),
    }
}

#[inline(always)]
pub fn equal(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len()
        && match one.len() {
            16..=32 => ends::<16>(one) == ends::<16>(other),
            8..16 => ends::<8>(one) == ends::<8>(other),
            4..8 => ends::<4>(one) == ends::<4>(other),
            len @ 1..4 => one[0] == other[0] && one[len / 2] == other[len / 2] && one[len - 1] == other[len - 1],
            _ => one == other,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_counts_at_every_length() {
        let source: Vec<u8> = (1..=70).collect();
        for len in 0..70 {
            let mut target = [0; 70];
            copy(&mut target, &source[..len]);
            assert_eq!((&target[..len], target[len]), (&source[..len], 0));
            assert!(equal(&target[..len], &source[..len]) && !equal(&target[..len], &source[..=len]));
            for at in 0..len {
                let mut changed = target;
                changed[at] = 0;
                assert!(!equal(&changed[..len], &source[..len]), "byte {at} of {len}");
            }
        }
    }
}
