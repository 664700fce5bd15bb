//! Rewrites the subjects that match one filter, without allocating.
//!
//! A destination is a list of tokens. Each is literal, `$N` for the filter's Nth `*`, a function such as
//! `{{partition(8,1)}}`, or a final `>` for what the filter's `>` matched. A partition is the one that nats-server
//! picks, so a swap of servers moves no key to another consumer.

use super::{is_valid_filter, tokens};

#[derive(Debug, Clone, PartialEq)]
pub struct Transform {
    parts: Box<[Part]>,
}

/// One token of a destination. A `place` counts the tokens of the subject from 0.
#[derive(Debug, Clone, PartialEq)]
enum Part {
    Literal(Box<str>),
    Token {
        place: usize,
    },
    Rest {
        place: usize,
    },
    /// Hashes the tokens at `places`, or the whole subject if there are none.
    Partition {
        count: u32,
        places: Box<[usize]>,
    },
    Random {
        count: u32,
    },
    /// Leaves a token whole unless it is longer than `bytes`.
    Cut {
        place: usize,
        cut: Cut,
        bytes: usize,
    },
    Split {
        place: usize,
        delimiter: Box<str>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Cut {
    SplitFromLeft,
    SplitFromRight,
    SliceFromLeft,
    SliceFromRight,
    Left,
    Right,
}

/// Each word of a name may start with a small letter or a capital.
const CUTS: [(&str, Cut); 6] = [
    ("SplitFromLeft", Cut::SplitFromLeft),
    ("SplitFromRight", Cut::SplitFromRight),
    ("SliceFromLeft", Cut::SliceFromLeft),
    ("SliceFromRight", Cut::SliceFromRight),
    ("Left", Cut::Left),
    ("Right", Cut::Right),
];

/// Why a destination does not suit its source. A number is that of the destination's token, counted from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TransformError {
    #[error("it is not a valid subject")]
    Subject,
    #[error("it holds a *; write $1 or {{{{wildcard(1)}}}} for the source's first")]
    Star,
    #[error("it must end in > if the source does, and only then")]
    Rest,
    #[error("token {0} is not a known function")]
    Function(usize),
    #[error("the arguments in token {0} do not suit its function")]
    Arguments(usize),
    #[error("token {0} refers to a * that the source lacks")]
    Wildcard(usize),
    #[error("an import must use each * of the source, and no function but wildcard")]
    Irreversible,
}

impl Transform {
    /// For a mapping, which may use any function and leave wildcards out.
    pub fn new(source: &str, destination: &str) -> Result<Self, TransformError> {
        if !is_valid_filter(source.as_bytes()) || !is_valid_filter(destination.as_bytes()) {
            return Err(TransformError::Subject);
        }
        let ends_in_rest = |filter: &str| filter.rsplit('.').next() == Some(">");
        if ends_in_rest(source) != ends_in_rest(destination) {
            return Err(TransformError::Rest);
        }
        let source = Source::of(source, ends_in_rest(source));
        let parts = destination.split('.').zip(1..).map(|(token, number)| source.part(token, number));
        Ok(Self { parts: parts.collect::<Result<_, _>>()? })
    }

    /// For an import, which may only move wildcards about. Here the destination's Nth `*` stands for the source's.
    pub fn strict(source: &str, destination: &str) -> Result<Self, TransformError> {
        let mut numbers = (1..).map(|number| format!("${number}"));
        let numbered = destination.split('.').filter_map(|token| match token {
            "*" => numbers.next(),
            _ => Some(token.into()),
        });
        let transform = Self::new(source, &numbered.collect::<Vec<_>>().join("."))?;
        let is_plain = |part: &Part| matches!(part, Part::Literal(_) | Part::Token { .. } | Part::Rest { .. });
        let is_reversible = transform.parts.iter().all(is_plain) && transform.places().count() >= stars(source).count();
        if is_reversible { Ok(transform) } else { Err(TransformError::Irreversible) }
    }

    /// Turns every subject into this one.
    pub fn constant(subject: &str) -> Self {
        Self { parts: [Part::Literal(subject.into())].into() }
    }

    /// The filter that the results of a `strict` transform match.
    pub fn destination_filter(&self) -> String {
        let tokens = self.parts.iter().map(|part| match part {
            Part::Literal(text) => text,
            Part::Rest { .. } => ">",
            _ => "*",
        });
        tokens.collect::<Vec<_>>().join(".")
    }

    /// Leads from the results of a `strict` transform back to its `source`.
    ///
    /// As in nats-server, the wildcards are rearranged in the same way again. That undoes a swap, but not a rotation of
    /// three or more.
    pub fn reverse(&self, source: &str) -> Result<Self, TransformError> {
        let stars: Vec<usize> = stars(source).collect();
        let mut numbers = self.places().map(|place| stars.binary_search(&place).map(|index| format!("${}", index + 1)));
        let tokens =
            source.split('.').map(|token| if token == "*" { numbers.next()?.ok() } else { Some(token.into()) });
        let tokens: Vec<String> = tokens.collect::<Option<_>>().ok_or(TransformError::Irreversible)?;
        Self::strict(&self.destination_filter(), &tokens.join("."))
    }

    /// For each wildcard of a `strict` transform's results, the place of the token that it takes.
    pub fn places(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter_map(|part| if let Part::Token { place } = part { Some(*place) } else { None })
    }

    /// Appends what `subject`, which must match the source filter, becomes. `split` of a token that is all delimiters
    /// gives an empty token.
    pub fn apply(&self, subject: &[u8], rng: &mut fastrand::Rng, out: &mut Vec<u8>) {
        let token = |place: &usize| tokens(subject).nth(*place).unwrap_or_default();
        for (index, part) in self.parts.iter().enumerate() {
            if index > 0 {
                out.push(b'.');
            }
            match part {
                Part::Literal(text) => out.extend_from_slice(text.as_bytes()),
                Part::Token { place } => out.extend_from_slice(token(place)),
                Part::Rest { place } => {
                    out.extend_from_slice(subject.splitn(place + 1, |&byte| byte == b'.').last().unwrap_or_default());
                }
                Part::Partition { count, places } => {
                    let hash = if places.is_empty() { fnv(subject.iter()) } else { fnv(places.iter().flat_map(token)) };
                    write_number(hash.checked_rem(*count).unwrap_or(0), out);
                }
                Part::Random { count } => write_number(rng.u32(..(*count).max(1)), out),
                Part::Cut { place, cut, bytes } => cut.apply(token(place), *bytes, out),
                Part::Split { place, delimiter } => split(token(place), delimiter.as_bytes(), out),
            }
        }
    }
}

fn stars(filter: &str) -> impl Iterator<Item = usize> {
    filter.split('.').enumerate().filter_map(|(place, token)| (token == "*").then_some(place))
}

/// What a destination needs to know of its source filter.
struct Source {
    stars: Vec<usize>,
    last_place: usize,
    is_literal: bool,
}

impl Source {
    fn of(filter: &str, ends_in_rest: bool) -> Self {
        let stars: Vec<usize> = stars(filter).collect();
        Self { is_literal: stars.is_empty() && !ends_in_rest, stars, last_place: filter.matches('.').count() }
    }

    fn part(&self, token: &str, number: usize) -> Result<Part, TransformError> {
        if let Some(call) = token.strip_prefix("{{").and_then(|call| call.strip_suffix("}}")).filter(|c| !c.is_empty())
        {
            return self.function(call, number);
        } else if let Some(star) = token.strip_prefix('$').filter(|star| star.parse::<i64>().is_ok()) {
            return Ok(Part::Token { place: self.place(star, number)? });
        }
        match token {
            "*" => Err(TransformError::Star),
            ">" => Ok(Part::Rest { place: self.last_place }),
            _ if has_space(token) => Err(TransformError::Subject),
            _ => Ok(Part::Literal(token.into())),
        }
    }

    fn function(&self, call: &str, number: usize) -> Result<Part, TransformError> {
        let call = call.trim_ascii().strip_suffix(')').and_then(|call| call.split_once('('));
        let (name, arguments) = call.ok_or(TransformError::Function(number))?;
        let is = |known: &str| {
            let name = name.trim_ascii_end();
            name.len() == known.len() && name.bytes().zip(known.bytes()).all(|(a, b)| a == b || a == b | 0x20)
        };
        let unsuited = TransformError::Arguments(number);
        let place = |star: &str| self.place(star, number);
        let integer = |text: &str| text.trim_ascii().parse::<i32>().map_err(|_| unsuited);
        let cut = CUTS.iter().find(|(known, _)| is(known));
        let arguments: Vec<&str> = arguments.split(',').map(str::trim_ascii_start).collect();
        match (arguments.as_slice(), cut) {
            ([star], _) if is("Wildcard") => Ok(Part::Token { place: place(star)? }),
            ([count], _) if is("Random") => Ok(Part::Random { count: integer(count)?.unsigned_abs() }),
            ([count, stars @ ..], _) if is("Partition") => {
                let stars = if self.is_literal { &[] } else { stars };
                let places = stars.iter().copied().map(place).collect::<Result<_, _>>()?;
                Ok(Part::Partition { count: integer(count)?.cast_unsigned(), places })
            }
            ([star, delimiter], _) if is("Split") && !has_space(delimiter) => {
                Ok(Part::Split { place: place(star)?, delimiter: (*delimiter).into() })
            }
            ([star, bytes], Some(&(_, cut))) => {
                let bytes = usize::try_from(integer(bytes)?).ok().filter(|&bytes| bytes > 0).unwrap_or(usize::MAX);
                Ok(Part::Cut { place: place(star)?, cut, bytes })
            }
            _ if cut.is_some() || ["Wildcard", "Random", "Split"].into_iter().any(is) => Err(unsuited),
            _ => Err(TransformError::Function(number)),
        }
    }

    /// Where the `*` with this number is. For a number below 1, nats-server takes the subject's first token.
    fn place(&self, star: &str, number: usize) -> Result<usize, TransformError> {
        match star.trim_ascii().parse::<isize>().map_err(|_| TransformError::Arguments(number))? {
            ..=0 => (!self.is_literal).then_some(0),
            star => self.stars.get(star.unsigned_abs() - 1).copied(),
        }
        .ok_or(TransformError::Wildcard(number))
    }
}

fn has_space(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_whitespace())
}

impl Cut {
    fn apply(self, token: &[u8], bytes: usize, out: &mut Vec<u8>) {
        let others = token.len().saturating_sub(bytes);
        match self {
            _ if others == 0 => out.extend_from_slice(token),
            Self::SplitFromLeft => join([&token[..bytes], &token[bytes..]], out),
            Self::SplitFromRight => join([&token[..others], &token[others..]], out),
            Self::SliceFromLeft => join(token.chunks(bytes), out),
            Self::SliceFromRight => join(token.rchunks(bytes).rev(), out),
            Self::Left => out.extend_from_slice(&token[..bytes]),
            Self::Right => out.extend_from_slice(&token[others..]),
        }
    }
}

/// An empty delimiter parts the characters.
fn split(token: &[u8], delimiter: &[u8], out: &mut Vec<u8>) {
    if delimiter.is_empty() {
        return join(token.chunk_by(|_, next| next & 0xc0 == 0x80), out);
    }
    let mut start = 0;
    let ends = memchr::memmem::find_iter(token, delimiter).chain([token.len()]);
    join(ends.map(|end| &token[std::mem::replace(&mut start, end + delimiter.len())..end]), out);
}

/// Appends the pieces that are not empty, as tokens.
fn join<'a>(pieces: impl IntoIterator<Item = &'a [u8]>, out: &mut Vec<u8>) {
    for (index, piece) in pieces.into_iter().filter(|piece| !piece.is_empty()).enumerate() {
        if index > 0 {
            out.push(b'.');
        }
        out.extend_from_slice(piece);
    }
}

/// FNV-1a, in 32 bits.
fn fnv<'a>(bytes: impl Iterator<Item = &'a u8>) -> u32 {
    bytes.fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

fn write_number(number: u32, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

#[cfg(test)]
mod tests;
