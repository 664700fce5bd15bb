//! Reads the PROXY protocol's header, in version 1 or 2. More bytes never change a verdict that is not `Incomplete`.

use std::net::{IpAddr, SocketAddr};

use memchr::memmem;

const V1_PREFIX: &[u8] = b"PROXY ";
const V1_BYTES_MAX: usize = 107;
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_FIXED_BYTES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The connection does not begin with a header.
    Absent,
    /// More bytes are needed. A header has at most 64 KiB and 16 bytes.
    Incomplete,
    /// A header of `len` bytes. A proxy's own health check has no client.
    Header { len: usize, client: Option<SocketAddr> },
}

pub fn parse(bytes: &[u8]) -> Result<Verdict, &'static str> {
    let start = &bytes[..bytes.len().min(V1_PREFIX.len())];
    if !V1_PREFIX.starts_with(start) && !V2_SIGNATURE.starts_with(start) {
        Ok(Verdict::Absent)
    } else if start.len() < V1_PREFIX.len() {
        Ok(Verdict::Incomplete)
    } else if start == V1_PREFIX {
        parse_line(bytes)
    } else {
        parse_binary(bytes)
    }
}

fn parse_line(bytes: &[u8]) -> Result<Verdict, &'static str> {
    let Some(end) = memmem::find(&bytes[..bytes.len().min(V1_BYTES_MAX)], b"\r\n") else {
        return if bytes.len() < V1_BYTES_MAX { Ok(Verdict::Incomplete) } else { Err("the line is too long") };
    };
    let line = String::from_utf8_lossy(&bytes[V1_PREFIX.len()..end]);
    let client = match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        ["UNKNOWN", ..] => None,
        [family @ ("TCP4" | "TCP6"), source, destination, source_port, destination_port] => {
            let address = |ip: &str, port: &str| -> Result<_, &'static str> {
                let ip = ip.parse::<IpAddr>().ok().filter(|ip| ip.is_ipv4() == (family == "TCP4"));
                let port = port.parse().ok().filter(|_| !port.starts_with('+'));
                Ok(SocketAddr::new(ip.ok_or("an address is not of its family")?, port.ok_or("a port is invalid")?))
            };
            address(destination, destination_port)?;
            Some(address(source, source_port)?)
        }
        _ => return Err("the line is not a protocol, two addresses and two ports"),
    };
    Ok(Verdict::Header { len: end + 2, client })
}

fn parse_binary(bytes: &[u8]) -> Result<Verdict, &'static str> {
    let Some(&[ref signature @ .., command, family, high, low]) = bytes.first_chunk::<V2_FIXED_BYTES>() else {
        return Ok(Verdict::Incomplete);
    };
    let ip_len = match (command, family) {
        _ if signature != V2_SIGNATURE => return Err("the signature is invalid"),
        (0x20, _) | (0x21, 0x01) => 0,
        (0x21, 0x11) => 4,
        (0x21, 0x21) => 16,
        (0x21, _) => return Err("only TCP over IPv4 or IPv6 is supported"),
        _ => return Err("the version or command is unknown"),
    };
    let len = V2_FIXED_BYTES + usize::from(u16::from_be_bytes([high, low]));
    let Some(body) = bytes.get(V2_FIXED_BYTES..len) else { return Ok(Verdict::Incomplete) };
    if ip_len == 0 {
        return Ok(Verdict::Header { len, client: None });
    }
    let Some(&[high, low, _, _]) = body.get(2 * ip_len..).and_then(<[u8]>::first_chunk) else {
        return Err("the addresses are cut short");
    };
    let ip = match body.first_chunk::<16>().filter(|_| ip_len == 16) {
        Some(&octets) => IpAddr::from(octets),
        None => IpAddr::from([body[0], body[1], body[2], body[3]]),
    };
    Ok(Verdict::Header { len, client: Some(SocketAddr::new(ip, u16::from_be_bytes([high, low]))) })
}
