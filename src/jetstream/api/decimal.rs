//! Reads and writes unsigned decimal numbers, with the standard library's results.
//!
//! Every delivery and every ack holds some forty digits, so these take eight at a time, as the bytes of one word.

const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);
const POWERS: [u64; 9] = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];
const WORD_BASE: u64 = POWERS[8];

/// Digits and nothing else.
#[inline]
pub fn number(text: &[u8]) -> Option<u64> {
    leading_number(text).and_then(|(number, rest)| rest.is_empty().then_some(number))
}

/// The digits that `text` starts with, and what follows them. `None` if there are none, or they overflow.
#[inline(always)]
pub fn leading_number(text: &[u8]) -> Option<(u64, &[u8])> {
    let (mut sum, mut rest) = (0_u64, text);
    while let Some(word) = rest.first_chunk() {
        let digits = u64::from_le_bytes(*word) ^ ZEROS;
        let others = (digits | digits.wrapping_add(0x0606_0606_0606_0606)) & 0xf0f0_f0f0_f0f0_f0f0;
        let count = others.trailing_zeros() / 8;
        sum = sum.checked_mul(POWERS[count as usize])?.checked_add(join(digits.unbounded_shl(64 - 8 * count)))?;
        rest = &rest[count as usize..];
        if count < 8 {
            break;
        }
    }
    while let [digit @ b'0'..=b'9', after @ ..] = rest {
        (sum, rest) = (sum.checked_mul(10)?.checked_add((digit - b'0').into())?, after);
    }
    (rest.len() < text.len()).then_some((sum, rest))
}

#[inline(always)]
pub fn append(out: &mut Vec<u8>, number: u64) {
    let text = |digits: u64| (digits | ZEROS).to_le_bytes();
    let mut start_with = |number| {
        let digits = spread(number);
        let zeros = (digits | 1 << 56).trailing_zeros() / 8;
        // A copy of a fixed length is one instruction.
        out.extend_from_slice(&text(digits >> (8 * zeros)));
        out.truncate(out.len() - zeros as usize);
    };
    if number < WORD_BASE {
        return start_with(number);
    }
    let upper = number / WORD_BASE;
    if upper < WORD_BASE {
        start_with(upper);
    } else {
        start_with(upper / WORD_BASE);
        out.extend_from_slice(&text(spread(upper % WORD_BASE)));
    }
    out.extend_from_slice(&text(spread(number % WORD_BASE)));
}

/// The number whose digits are these bytes, from the lowest: joined in pairs, then fours, then all.
#[inline(always)]
fn join(digits: u64) -> u64 {
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    (fours & 0xffff) * 10_000 + (fours >> 32)
}

/// Undoes `join`. Each product and shift divides every lane at once, by 100 and then by 10.
#[inline(always)]
fn spread(number: u64) -> u64 {
    let fours = (number / 10_000) | ((number % 10_000) << 32);
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let pairs = hundreds | ((fours - 100 * hundreds) << 16);
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | ((pairs - 10 * tens) << 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_reads_as_the_standard_library_reads_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut text: Vec<_> = (0..rng.usize(..27)).map(|_| rng.u8(b'0'..=b'9')).collect();
            text.get_mut(rng.usize(..40)).into_iter().for_each(|byte| *byte = rng.u8(..));
            let (digits, rest) = text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
            let expected = str::from_utf8(digits).unwrap().parse().ok();
            assert_eq!(leading_number(&text), expected.map(|number| (number, rest)), "{text:?}");
            assert_eq!(number(&text), expected.filter(|_| rest.is_empty()), "{text:?}");
        }
    }

    #[test]
    fn a_number_is_written_as_the_standard_library_writes_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        let every_lane = (0..10_000).map(|four| four * 10_001);
        let edges = (0..20).flat_map(|power| [10_u64.pow(power) - 1, 10_u64.pow(power)]).chain([u64::MAX]);
        for value in every_lane.chain(edges).chain((0..10_000).map(|_| rng.u64(..) >> rng.u32(..64))) {
            let mut out = b"x".to_vec();
            append(&mut out, value);
            assert_eq!((number(&out[1..]), out), (Some(value), format!("x{value}").into_bytes()));
        }
    }
}
