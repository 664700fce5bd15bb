//! What streams and consumers may be called, and how much text they may carry.

use crate::subject;

pub(super) const NAME_BYTES_MAX: usize = 255;
pub(super) const DESCRIPTION_BYTES_MAX: usize = 4 << 10;
pub(super) const METADATA_BYTES_MAX: usize = 128 << 10;
/// For the subjects of a stream and the filters of a consumer, which are compared pair by pair.
pub(super) const FILTERS_MAX: usize = 4096;

pub(super) fn is_well_formed(name: &str) -> bool {
    !name.is_empty() && !name.contains(['.', '*', '>', '\0']) && !has_space(name) && !has_path_separator(name)
}

pub(super) fn has_path_separator(name: &str) -> bool {
    name.contains(['/', '\\'])
}

/// A filter that comes in JSON could hold the spaces and line breaks that one on a control line cannot.
pub(super) fn is_valid_filter(filter: &str) -> bool {
    subject::is_valid_filter(filter.as_bytes()) && !has_space(filter)
}

fn has_space(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_whitespace())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_valid_name(name: &str) -> bool {
        is_well_formed(name) && name.len() <= NAME_BYTES_MAX
    }

    #[test]
    fn a_name_is_one_token_and_one_file_name() {
        for good in ["a", "KV_b-1", "é", "$x", &"n".repeat(255)] {
            assert!(is_valid_name(good), "{good}");
        }
        for bad in ["", "..", "a/b", "a\\b", "a b", "a\r\n", "a*", ">", "a\0", &"n".repeat(256)] {
            assert!(!is_valid_name(bad), "{bad}");
        }
    }
}
