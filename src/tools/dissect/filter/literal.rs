//! A value in a filter, read in every way that it can be, since only a capture tells what type an option has.

use std::cmp::Ordering;
use std::net::IpAddr;

use crate::base::duration;
use crate::tools::dissect::fields::{Type, UNIT, Value};

#[derive(Clone)]
pub struct Literal {
    text: Vec<u8>,
    number: Option<i128>,
    boolean: Option<bool>,
    /// An address, and how many of its last bits do not count.
    network: Option<(IpAddr, u32)>,
}

impl Literal {
    /// Fails with what the type needs.
    pub fn new(text: Vec<u8>, wanted: Type) -> Result<Self, &'static str> {
        let word = str::from_utf8(&text).unwrap_or_default();
        let number = if wanted == Type::Seconds { seconds(word) } else { number(word) };
        let named = [("true", true), ("false", false)].into_iter().find(|it| word.eq_ignore_ascii_case(it.0));
        let boolean = named.map(|it| it.1).or(number.map(|number| number != 0));
        let network = network(word);
        match wanted {
            Type::Integer if number.is_none_or(|number| number % UNIT != 0) => Err("a whole number"),
            Type::Seconds if number.is_none() => Err("a time, such as 0.005 or 5ms"),
            Type::Address if network.is_none() => Err("an IP address or network"),
            _ => Ok(Self { text, number, boolean, network }),
        }
    }

    /// How the value compares with this.
    pub fn rank(&self, value: Value<'_>) -> Option<Ordering> {
        match value {
            Value::Present => None,
            Value::Text(text) => Some(text.cmp(&self.text)),
            Value::Number(number) => Some(number.cmp(&self.number?)),
            Value::Boolean(flag) => Some(flag.cmp(&self.boolean?)),
            Value::Address(ip) => {
                let (network, host_bits) = self.network.filter(|it| it.0.is_ipv4() == ip.is_ipv4())?;
                let prefix = |ip| match ip {
                    IpAddr::V4(ip) => u128::from(ip.to_bits()).unbounded_shr(host_bits),
                    IpAddr::V6(ip) => ip.to_bits().unbounded_shr(host_bits),
                };
                Some(prefix(ip).cmp(&prefix(network)))
            }
        }
    }
}

fn number(word: &str) -> Option<i128> {
    let (sign, digits) = word.strip_prefix('-').map_or((1, word), |digits| (-1, digits));
    let (digits, radix) = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&digits[2..], 16),
        [b'0', b'b' | b'B', ..] => (&digits[2..], 2),
        [b'0', b'0'..=b'9', ..] if !digits.contains('.') => (digits, 8),
        _ => return decimal(word),
    };
    Some(sign * i128::from(u64::from_str_radix(digits, radix).ok()?) * UNIT)
}

/// A number of seconds, or a duration with its unit. [`UNIT`] is a second in nanoseconds.
fn seconds(word: &str) -> Option<i128> {
    let (sign, magnitude) = word.strip_prefix('-').map_or((1, word), |magnitude| (-1, magnitude));
    decimal(word).or_else(|| Some(sign * duration::parse(magnitude).ok()?.as_nanos() as i128))
}

/// Exact to nine places, which a float is not for a time since the epoch.
fn decimal(word: &str) -> Option<i128> {
    let float: f64 = word.parse().ok().filter(|float: &f64| float.abs() < 1e20)?;
    if word.contains(['e', 'E']) {
        return Some((float * UNIT as f64).round() as i128);
    }
    let (whole, fraction) = word.split_once('.').unwrap_or((word, ""));
    format!("{whole}{fraction:0<9.9}").parse().ok()
}

fn network(word: &str) -> Option<(IpAddr, u32)> {
    let Some((ip, prefix_len)) = word.split_once('/') else { return Some((word.parse().ok()?, 0)) };
    let ip: IpAddr = ip.parse().ok()?;
    Some((ip, u32::checked_sub(if ip.is_ipv4() { 32 } else { 128 }, prefix_len.parse().ok()?)?))
}
