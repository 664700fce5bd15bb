//! Buffers output in bounded memory, and escapes it. After a write fails, the rest is dropped and the error is kept.

use std::io::{self, Write};
use std::net::IpAddr;

use base64::Engine;

use crate::protocol::Verb;

const SPILL_BYTES: usize = 64 << 10;
/// Long values are written in pieces of this size, since escaping may make them six times longer. A multiple of 3.
const PIECE_BYTES: usize = 48 << 10;

pub struct Out<'a> {
    pub buffer: Vec<u8>,
    sink: &'a mut dyn Write,
    error: Option<io::Error>,
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Text,
    Json,
}

impl<'a> Out<'a> {
    pub fn new(sink: &'a mut dyn Write) -> Self {
        Self { buffer: Vec::with_capacity(2 * SPILL_BYTES), sink, error: None }
    }

    #[inline(always)]
    pub fn raw(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.buffer.extend_from_slice(bytes.as_ref());
        self
    }

    #[inline(always)]
    pub fn number(&mut self, number: u64) -> &mut Self {
        write_number(&mut self.buffer, number);
        self
    }

    /// The commonest names are copied with a fixed length, which needs no call.
    #[inline(always)]
    pub fn verb(&mut self, verb: Verb) -> &mut Self {
        match verb.name().as_bytes() {
            &[first, second, third] => self.raw([first, second, third]),
            name => self.raw(name),
        }
    }

    pub fn seconds(&mut self, nanos: i64) -> &mut Self {
        write_seconds(&mut self.buffer, nanos, 9);
        self
    }

    /// For a terminal: bytes that are not UTF-8 become `\xNN`, and a backslash is doubled.
    #[inline]
    pub fn text(&mut self, bytes: &[u8]) -> &mut Self {
        self.escaped(bytes, Style::Text)
    }

    /// The inside of a JSON string: bytes that are not UTF-8 become U+FFFD.
    #[inline]
    pub fn json_text(&mut self, bytes: &[u8]) -> &mut Self {
        self.escaped(bytes, Style::Json)
    }

    pub fn base64(&mut self, bytes: &[u8]) -> &mut Self {
        for piece in bytes.chunks(PIECE_BYTES) {
            let start = self.buffer.len();
            self.buffer.resize(start + piece.len().div_ceil(3) * 4, 0);
            let encoded = base64::engine::general_purpose::STANDARD.encode_slice(piece, &mut self.buffer[start..]);
            encoded.expect("room was made");
            self.spill();
        }
        self
    }

    #[inline(always)]
    fn escaped(&mut self, bytes: &[u8], style: Style) -> &mut Self {
        if bytes.len() <= PIECE_BYTES && plain_len(bytes, style) == bytes.len() {
            self.raw(bytes)
        } else {
            self.escape_slowly(bytes, style)
        }
    }

    fn escape_slowly(&mut self, mut bytes: &[u8], style: Style) -> &mut Self {
        while !bytes.is_empty() {
            let (plain, rest) = bytes.split_at(plain_len(&bytes[..bytes.len().min(PIECE_BYTES)], style));
            self.raw(plain).spill();
            let len = match (rest.first(), style) {
                (None, _) => 0,
                (Some(&byte @ (b'\\' | b'"')), _) if byte == b'\\' || style == Style::Json => self.pair(byte),
                (Some(b'\n'), _) => self.pair(b'n'),
                (Some(b'\r'), _) => self.pair(b'r'),
                (Some(b'\t'), _) => self.pair(b't'),
                _ => self.character(rest, style),
            };
            bytes = &rest[len..];
        }
        self
    }

    fn pair(&mut self, letter: u8) -> usize {
        self.raw([b'\\', letter]);
        1
    }

    /// Writes the first character, or else the first byte, and returns its length.
    fn character(&mut self, bytes: &[u8], style: Style) -> usize {
        let len = (bytes[0].leading_ones() as usize).max(1);
        let character = bytes.get(..len).and_then(|bytes| str::from_utf8(bytes).ok()?.chars().next());
        match (character, style) {
            (Some(character), _) if !is_unsafe(character) => self.raw(&bytes[..len]),
            (None | Some('\0'..='\x7f'), Style::Text) => self.raw("\\x").raw(hex(bytes[0])),
            (None, Style::Json) => self.raw("\u{fffd}"),
            (Some(character), _) => self.raw("\\u").raw(hex((character as u32 >> 8) as u8)).raw(hex(character as u8)),
        };
        character.map_or(1, char::len_utf8)
    }

    /// Writes out what has gathered, if that is much.
    #[inline]
    pub fn spill(&mut self) {
        if self.buffer.len() >= SPILL_BYTES {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        if self.error.is_none() && !self.buffer.is_empty() {
            self.error = self.sink.write_all(&self.buffer).and_then(|()| self.sink.flush()).err();
        }
        self.buffer.clear();
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub fn close(&mut self) -> io::Result<()> {
        self.flush();
        self.error.take().map_or(Ok(()), Err)
    }
}

/// How many of the first bytes are printable ASCII that needs no escape, looking at eight at a time.
#[inline(always)]
fn plain_len(bytes: &[u8], style: Style) -> usize {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let quote = if style == Style::Json { b'"' } else { b'\\' };
    // A borrow or carry can only mark a byte after one that is marked rightly.
    let doubts = |eight: &[u8; 8]| {
        let word = u64::from_le_bytes(*eight);
        let equal = |byte: u8| (word ^ (ONES * u64::from(byte))).wrapping_sub(ONES);
        (word | word.wrapping_add(ONES) | word.wrapping_sub(ONES * 0x20) | equal(b'\\') | equal(quote)) & (ONES * 0x80)
    };
    let Some(last_at) = bytes.len().checked_sub(8) else {
        return bytes.iter().take_while(|&&byte| matches!(byte, b' '..=b'~') && byte != b'\\' && byte != quote).count();
    };
    let mut at = 0;
    loop {
        match doubts(bytes[at..].first_chunk().expect("eight are left")) {
            0 if at == last_at => return bytes.len(),
            0 => at = last_at.min(at + 8),
            marks => return at + marks.trailing_zeros() as usize / 8,
        }
    }
}

/// Control characters, line separators, and those that reverse the text around them.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn hex(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)])
}

/// For messages, which keep their backslashes.
pub fn one_line(bytes: &[u8]) -> String {
    let mut line = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        if is_unsafe(character) { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

#[inline(always)]
pub fn write_number(buffer: &mut Vec<u8>, number: u64) {
    let digit = |number: u64| b'0' + (number % 10) as u8;
    // Most numbers are short, and a copy of a fixed length needs no call.
    match number {
        0..10 => buffer.push(digit(number)),
        10..100 => buffer.extend_from_slice(&[digit(number / 10), digit(number)]),
        100..1000 => buffer.extend_from_slice(&[digit(number / 100), digit(number / 10), digit(number)]),
        _ => write_long_number(buffer, number),
    }
}

fn write_long_number(buffer: &mut Vec<u8>, number: u64) {
    const EIGHT_DIGITS: u64 = 100_000_000;
    if number >= EIGHT_DIGITS {
        write_number(buffer, number / EIGHT_DIGITS);
        return buffer.extend_from_slice(&eight_digits(number % EIGHT_DIGITS));
    }
    let digits = u64::from_le_bytes(eight_digits(number));
    let zeros = (digits ^ u64::from_ne_bytes([b'0'; 8])).trailing_zeros() as usize / 8;
    buffer.extend_from_slice(&(digits >> (8 * zeros)).to_le_bytes());
    buffer.truncate(buffer.len() - zeros);
}

/// With leading zeros. Each step splits every lane in two, and divides by multiplying.
#[inline(always)]
fn eight_digits(number: u64) -> [u8; 8] {
    let fours = (number / 10_000) | ((number % 10_000) << 32);
    let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let pairs = hundreds | ((fours - hundreds * 100) << 16);
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    (tens | ((pairs - tens * 10) << 8) | u64::from_ne_bytes([b'0'; 8])).to_le_bytes()
}

pub fn write_seconds(buffer: &mut Vec<u8>, nanos: i64, decimals: usize) {
    const SECOND: u64 = 1_000_000_000;
    buffer.extend((nanos < 0).then_some(b'-'));
    write_number(buffer, nanos.unsigned_abs() / SECOND);
    let fraction = nanos.unsigned_abs() % SECOND;
    buffer.extend_from_slice(&[b'.', b'0' + (fraction / (SECOND / 10)) as u8]);
    buffer.extend_from_slice(&eight_digits(fraction % (SECOND / 10)));
    buffer.truncate(buffer.len() - (9 - decimals));
}

pub fn write_ip(buffer: &mut Vec<u8>, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => {
            for octet in ip.octets() {
                write_number(buffer, octet.into());
                buffer.push(b'.');
            }
            buffer.pop();
        }
        IpAddr::V6(ip) => {
            // The standard library's formatting would take longer than all else that is done for a small packet.
            let groups = ip.segments();
            let zeros_at = |at: usize| groups[at..].iter().take_while(|&&group| group == 0).count();
            let (len, at) = (0..8).rev().map(|at| (zeros_at(at), at)).max_by_key(|run| run.0).unwrap_or_default();
            let (before, after) =
                if len < 2 { (&groups[..], None) } else { (&groups[..at], Some(&groups[at + len..])) };
            write_groups(buffer, before);
            if let Some(after) = after {
                buffer.extend_from_slice(b"::");
                write_groups(buffer, after);
            }
        }
    }
}

fn write_groups(buffer: &mut Vec<u8>, groups: &[u16]) {
    for (index, group) in groups.iter().enumerate() {
        buffer.extend((index > 0).then_some(b':'));
        let digits = group.to_be_bytes().map(hex);
        buffer.extend(&digits.as_flattened()[(group.leading_zeros() as usize / 4).min(3)..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(write: impl FnOnce(&mut Out<'_>)) -> String {
        let mut sink = Vec::new();
        let mut out = Out::new(&mut sink);
        write(&mut out);
        out.close().unwrap();
        String::from_utf8(sink).unwrap()
    }

    #[test]
    fn text_shows_every_byte_and_controls_no_terminal() {
        let shown = written(|out| _ = out.text(b"a\x1b[2J\"\\\r\n\x7f\xff\xc3\xa9\xc2\x9b\xe2\x80\xae"));
        assert_eq!(shown, r#"a\x1b[2J"\\\r\n\x7f\xffé\u009b\u202e"#);
    }

    #[test]
    fn json_text_reads_back_as_it_was() {
        let mut rng = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = "aaaaaaaaaaaa ~!#[]\"\\\n\0\x1f\x7fé\u{9b}\u{2028}😀".chars().collect();
        for len in (0..2000).map(|round| round % 40).chain([3 * PIECE_BYTES]) {
            let text: String = (0..len).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let json = written(|out| _ = out.raw("\"").json_text(text.as_bytes()).raw("\""));
            assert!(!json.chars().any(is_unsafe));
            assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
        assert_eq!(written(|out| _ = out.text(&[b'"'; 2 * PIECE_BYTES + 1])), "\"".repeat(2 * PIECE_BYTES + 1));
    }

    #[test]
    fn numbers_are_written_as_the_standard_library_writes_them() {
        let (mut rng, mut buffer) = (fastrand::Rng::with_seed(1), Vec::new());
        let edges = (0..20).flat_map(|power| [10u64.pow(power) - 1, 10u64.pow(power)]);
        for number in
            (0..10_000).map(|half| half * 10_001).chain(edges).chain((0..640).map(|at| rng.u64(..) >> (at % 64)))
        {
            buffer.clear();
            write_number(&mut buffer, number);
            assert_eq!(buffer, number.to_string().as_bytes());
        }
        assert_eq!(written(|out| _ = out.seconds(-12_003_456_789)), "-12.003456789");
    }

    #[test]
    fn addresses_are_written_as_the_standard_library_writes_them() {
        for zeros in 0..=u8::MAX {
            let groups = [1, 0x20, 0x300, 0x4000, 0xabcd, 6, 7, 8];
            let ip = IpAddr::from(std::array::from_fn::<u16, 8, _>(|at| groups[at] * u16::from(zeros >> at & 1)));
            assert_eq!(written(|out| write_ip(&mut out.buffer, ip)), ip.to_string());
        }
    }
}
