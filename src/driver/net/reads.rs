//! Aligns the buffers of long reads, for both drivers.

/// How much longer than its reads a buffer must be, to leave room for [`padding`].
pub const PADDING_BYTES_MAX: usize = 4096;

/// How many bytes to skip at the start of `buffer`, so that reads begin in the middle of a page.
///
/// The kernel copies with `rep movsb`, which on AMD Zen 3 is over ten times slower when the destination lies up to 63
/// bytes further into its page than the source. A socket's bytes often begin a page, and a large allocation begins 16
/// bytes into one. The middle also keeps clear of that when the bytes are sent on behind slightly longer control lines.
pub fn padding(buffer: *const u8) -> usize {
    (PADDING_BYTES_MAX / 2).wrapping_sub(buffer.addr()) % PADDING_BYTES_MAX
}
