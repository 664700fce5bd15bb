//! Properties of the record layer and of the OCSP reader that hold for any input, for fuzzers and seeded tests.
//!
//! Random bytes never pass a MAC or a signature. So an input is a script for a peer that holds the keys.

mod client;
mod ocsp;
mod records;

pub use self::ocsp::assert_only_signed_answers_count;
pub use self::records::assert_only_authentic_records_count;

/// Takes the next byte of a script, or zero once the script has ended.
fn next_byte(script: &mut &[u8]) -> u8 {
    script.split_off_first().copied().unwrap_or(0)
}

fn next_u16(script: &mut &[u8]) -> usize {
    u16::from_be_bytes([next_byte(script), next_byte(script)]).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a random script. Half of its bytes are small numbers, since those select most of the cases.
    fn script(seed: u64) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..rng.usize(..40)).map(|_| if rng.bool() { rng.u8(..4) } else { rng.u8(..) }).collect()
    }

    #[test]
    fn only_authentic_records_count() {
        (0..200).for_each(|seed| assert_only_authentic_records_count(&script(seed)));
    }

    #[test]
    fn only_signed_answers_count() {
        (0..200).for_each(|seed| assert_only_signed_answers_count(&script(seed)));
    }
}
