use super::*;
use crate::tools::dissect::fuzz::{assert_filters_are_read_soundly, dissect, sample};
use crate::tools::dissect::{Settings, fields};

fn selected(filter: &str) -> String {
    let filter = Some(Filter::parse(filter).unwrap_or_else(|error| panic!("{filter}: {error}")));
    let output = dissect(&sample(), &Settings { filter, ..Settings::default() }).0;
    output.lines().map(|line| line.split_whitespace().nth(6).unwrap()).collect::<Vec<_>>().join(" ")
}

#[rustfmt::skip]
const CASES: &[(&str, &str)] = &[
    ("nats.msg", "MSG"),
    ("nats.ok||nats.err", "+OK -ERR"),
    ("nats.reply_to", "PUB"),
    ("nats.headers.length", "HPUB HMSG"),
    (r#"nats.op == "unsub""#, "UNSUB"),
    ("nats.op in {PING, +OK}", "PING +OK"),
    // Repeated and absent fields.
    (r#"nats.header.name == "LUNCH""#, "HPUB"),
    (r#"nats.header.name == "lunch""#, ""),
    (r#"nats.header.name != "LUNCH""#, ""),
    (r#"nats.header.name ne "DINNER""#, "HPUB"),
    (r#"nats.header.name !== "LUNCH""#, "HPUB"),
    (r#"nats.header.name === "LUNCH""#, ""),
    (r#"any nats.header.name != "LUNCH""#, "HPUB"),
    (r#"all nats.header.value contains "u""#, "HPUB"),
    (r#"all nats.header.value contains "nut""#, ""),
    (r#"nats.header.name not in {"LUNCH"}"#, ""),
    (r#"nats.header.name not in {"TEA"}"#, "HPUB"),
    (r#"any nats.header.name not in {"LUNCH"}"#, "HPUB"),
    (r#"nats.subscription.id != "9""#, "SUB UNSUB"),
    // Precedence.
    ("nats.ping or nats.pong and nats.ok", "PING"),
    ("(nats.ping or nats.pong) and not nats.ping", "PONG"),
    ("!nats.ping && nats.pong", "PONG"),
    ("nats.ping or nats.ping xor nats.ping", "PING"),
    ("nats.headers ^^ nats.hmsg and nats.sub", "HPUB HMSG"),
    ("not nats.body.length > 0 AND nats.total_length", "HMSG PUB"),
    // Numbers and times.
    ("nats.body.length>=5", "PUB MSG"),
    ("nats.body.length lt 1", "HMSG PUB"),
    ("nats.subscription.id == 7", "SUB UNSUB"),
    ("nats.subscription.max_msgs == 0xa && nats.subscription.max_msgs == 012 && nats.subscription.max_msgs == 0b1010", "UNSUB"),
    ("nats.total_length in {1..5, 46}", "PUB HPUB"),
    ("nats.response.latency == 0.002 and nats.response.latency == 2ms and nats.response.latency == 2e-3", "MSG"),
    ("nats.response.latency > 1999999ns and nats.response.latency < 2001us", "MSG"),
    ("nats.response.latency > .002", ""),
    ("frame.time_epoch > 1700000000.014999999", "-ERR"),
    // Text.
    (r#"nats.subject contains "eu""#, "PUB"),
    (r#"nats.subject matches "^ORDERS\\.eu""#, "PUB"),
    (r#"nats.subject ~ "^_inbox\.\d$""#, "MSG HMSG"),
    (r#"nats.subject matches "(?-i)ORDERS""#, ""),
    (r#"nats.subject == "a\\b" and nats.subject == r"a\b""#, "PUB"),
    (r#"nats.payload == "\x50\111\u004eG\r\n""#, "MSG"),
    (r#"nats.payload matches "\xff|hello""#, "PUB"),
    (r#"nats.err_msg == "Stale Connection""#, "-ERR"),
    (r#"nats.subject > "n""#, "SUB PUB"),
    // Options.
    ("nats.info.max_payload > 999999", "INFO"),
    ("nats.info.headers == TRUE and nats.info.headers == 1", "INFO"),
    ("nats.connect.verbose and nats.connect.Verbose == false", "CONNECT"),
    ("nats.connect.more.ratio < 0.6", "CONNECT"),
    (r#"nats.info.connect_urls == "b:2""#, "INFO"),
    (r#"nats.info.max_payload != "big""#, "INFO"),
    ("nats.info.user or nats.connect.use or nats.connect.none != 1", ""),
    // The layers below.
    ("ip.src == 10.0.0.2 and ip.addr == 10.0.0.0/8 and tcp.port == 4222 and frame.number < 8", "INFO PONG"),
    ("ipv6.addr == ::/0 or ip.addr != 10.0.0.1", ""),
];

#[test]
fn filters_mean_what_they_do_in_wireshark() {
    for (filter, operations) in CASES {
        assert_eq!(selected(filter), *operations, "{filter}");
    }
    assert_eq!(selected(" "), selected("nats"));
}

#[test]
fn a_bad_filter_is_told_what_is_wrong_and_where() {
    for (filter, problem) in [
        ("nats.pub and nats.subjct", "unknown field `nats.subjct`; did you mean `nats.subject`? (at character 14)"),
        ("subject", "did you mean `nats.subject`?"),
        ("NATS.MSG", "did you mean `nats.msg`?"),
        ("nats.reply", "did you mean `nats.reply_to`?"),
        ("nats.header.nam", "did you mean `nats.header.name`?"),
        ("nats.conect.lang", "did you mean `nats.connect.lang`?"),
        ("nats.info.", "did you mean `nats.info`?"),
        ("nats.subject ==", "expected a value, but found the end"),
        ("nats.subject == and nats.pub", "expected a value"),
        ("nats.subject = 1", "write `==`"),
        ("nats.subject == 'a'", "double quotes"),
        ("nats.subject == \"a", "no closing quote"),
        (r#"nats.subject == "\q""#, "no valid escape"),
        ("nats.subject == nats.reply_to", "two fields"),
        ("(nats.pub", "expected `)`"),
        ("nats.pub nats.msg", "expected an operator or the end"),
        ("nats.pub and", "expected a field"),
        ("nats.pub == 1", "has no value"),
        ("nats.body.length > big", "expected a whole number for `nats.body.length`, but found `big`"),
        ("nats.body.length contains 1", "is not text"),
        ("nats.response.latency > 5min", "a time"),
        ("nats.subject matches \"(\"", "bad regular expression: unclosed group"),
        ("len(nats.subject) > 1", "functions"),
        ("nats.response.in", "`nats.request.in`"),
        ("\x1b", r"unexpected `\u{1b}`"),
        (&"(!".repeat(50_000), "nests more than 100 deep"),
    ] {
        let error = Filter::parse(filter).err().expect(filter).to_string();
        assert!(error.contains(problem), "{filter:.40}: {error}");
    }
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    assert_eq!(selected(&("nats.op == x or ".repeat(3000) + "nats.ping")), "PING");
}

#[test]
fn any_text_is_a_filter_or_a_one_line_error() {
    let words: Vec<_> = CASES.iter().flat_map(|case| case.0.split(' ')).chain(fields::names()).collect();
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut parts: Vec<_> = CASES[rng.usize(..CASES.len())].0.split(' ').collect();
        let at = rng.usize(..parts.len());
        parts[at] = words[rng.usize(..words.len())];
        let mut text = parts.join(" ");
        if rng.bool() {
            text.insert(rng.usize(..=text.len()), rng.choice(['"', '\\', '(', '.', '\n', 'é', '9', '-']).unwrap());
        }
        assert_filters_are_read_soundly(&text);
    }
}
