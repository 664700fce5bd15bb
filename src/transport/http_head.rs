//! Decides when the head of an HTTP request is worth parsing, so that a head which trickles in costs time in proportion
//! to its length.
//!
//! httparse starts over at each call. So it is called at the blank line that ends a head, and before that only often
//! enough to refuse what is not HTTP: at each of the first bytes, and then whenever the length has doubled.

use memchr::memchr_iter;

/// Room for the cookies of a site with single sign-on, and more than common proxies pass on. It is a power of two, so
/// a head is parsed when it gets this long.
pub const HEAD_BYTES_MAX: usize = 64 << 10;
const START_BYTES: usize = 256;

/// Returns the part of `bytes` to parse now, if any. `seen_len` is their length at the last call. They must not begin
/// with a blank line.
pub fn due_for_parsing(bytes: &[u8], seen_len: usize) -> Option<&[u8]> {
    let bytes = &bytes[..bytes.len().min(HEAD_BYTES_MAX)];
    let ends_blank_line = |at: usize| matches!(bytes[..seen_len + at], [.., b'\n'] | [.., b'\n', b'\r']);
    if memchr_iter(b'\n', &bytes[seen_len..]).any(ends_blank_line) {
        return Some(bytes);
    }
    let due_len = |len: usize| if len <= START_BYTES { len } else { 1 << len.ilog2() };
    (due_len(bytes.len()) > due_len(seen_len)).then(|| &bytes[..due_len(bytes.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_that_comes_byte_by_byte_is_parsed_a_few_times_over_and_at_its_end() {
        for line_end in ["\r\n", "\n"] {
            let cookies = format!("Cookie: {}{line_end}", "x".repeat(400)).repeat(100);
            let head = format!("GET / HTTP/1.1{line_end}{cookies}{line_end}").into_bytes();
            let parsed: Vec<_> = (1..=head.len()).filter_map(|len| due_for_parsing(&head[..len], len - 1)).collect();
            assert_eq!(parsed.last(), Some(&&head[..]));
            assert!(parsed.iter().map(|bytes| bytes.len()).sum::<usize>() < 4 * head.len());
        }
    }

    #[test]
    fn an_endless_head_is_parsed_at_the_limit() {
        let endless = vec![b'x'; HEAD_BYTES_MAX + 5];
        assert_eq!(due_for_parsing(&endless, HEAD_BYTES_MAX - 1).map(<[u8]>::len), Some(HEAD_BYTES_MAX));
    }
}
