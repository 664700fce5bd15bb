//! The forms of output, pairing, and secrets.

use serde_json::json;

use super::*;
use crate::tools::dissect::Filter;
use crate::tools::dissect::fields::Field;

const STATS: Form = Form::Stats { top: 2, as_json: false };
const FORMS: [Form; 5] = [Form::Summary, Form::Tree, Form::Json, STATS, Form::Stats { top: 0, as_json: true }];

fn printed(capture: &[u8], form: Form) -> String {
    dissect(capture, &Settings { form, ..Settings::default() }).0
}

fn capture_of(sent: &[(usize, &[u8])]) -> Vec<u8> {
    let mut wire = wire();
    pcap(RAW_IP, WHOLE, &[wire.handshake(), sent.iter().map(|&(end, data)| wire.send(end, data)).collect()].concat())
}

#[test]
fn each_operation_has_one_summary_line() {
    let operations = [
        "INFO name=one",
        "CONNECT lang=go",
        "PING",
        "PONG",
        "SUB orders.* group=workers sid=7",
        "+OK",
        "PUB orders.eu.created reply=_INBOX.1 bytes=5",
        "HPUB menu headers=45 bytes=1",
        "MSG _INBOX.1 sid=9 bytes=6 request=10 latency=0.002000s",
        "HMSG _INBOX.2 sid=9 status=408 headers=32 bytes=0",
        "UNSUB sid=7 max=10",
        r"PUB a\\b bytes=0",
        "-ERR 'Stale Connection'",
    ];
    assert_lists(&conversation(wire()), &operations, &[]);
    let first = "      4     0.003000 10.0.0.2:4222 -> 10.0.0.1:50000 server->client INFO name=one\n";
    assert!(printed(&sample(), Form::Summary).starts_with(first));
    let in_utc = dissect(&sample(), &Settings { shows_utc: true, ..Settings::default() }).0;
    assert!(in_utc.starts_with("      4 2023-11-14T22:13:20.003000Z 10."), "{in_utc}");
}

#[test]
fn json_and_the_tree_use_the_names_that_filters_do() {
    let (objects, tree) = (objects(&sample()).0, printed(&sample(), Form::Tree));
    let expected = json!({
        "frame.number": 11, "frame.time_epoch": 1700000000.01, "frame.time_relative": 0.01,
        "ip.src": "10.0.0.1", "ip.dst": "10.0.0.2", "tcp.srcport": 50000, "tcp.dstport": 4222, "tcp.stream": 0,
        "nats.direction": "client->server", "nats.op": "HPUB", "nats.hpub": true, "nats.subject": "menu",
        "nats.total_length": 46, "nats.headers.length": 45, "nats.body.length": 1,
        "nats.header.version": "NATS/1.0", "nats.header.version.major": 1, "nats.header.version.minor": 0,
        "nats.header.name": ["BREAKFAST", "LUNCH"], "nats.header.value": ["donut", "burger"], "nats.payload": "!",
    });
    assert_eq!(json!(objects[7]), expected);
    for (object, branch) in objects.iter().zip(tree.split("\n\n")) {
        // A float cannot hold a time since the epoch exactly.
        for (key, value) in object.iter().filter(|member| !member.1.is_object() && member.0 != "frame.time_epoch") {
            let tests: Vec<_> = match value.as_array() {
                Some(values) => values.iter().map(|value| format!("{key} == {value}")).collect(),
                None if matches!(Field::named(key), Some(Field::Operation(_))) => continue,
                None => vec![format!("{key} == {value}")],
            };
            let filter = format!("frame.number == {} and {}", object["frame.number"], tests.join(" and "));
            let settings = Settings { filter: Some(Filter::parse(&filter).unwrap()), ..Settings::default() };
            assert_eq!(brief_with(&sample(), &settings).0.len(), 1, "{filter}");
            let is_in_tree = key.starts_with("nats.") && key != "nats.direction" && value != "";
            assert!(!is_in_tree || branch.contains(&format!("    {key}: ")), "{key} in {branch}");
        }
    }
}

#[test]
fn a_reply_is_paired_once_and_only_with_a_request_from_the_other_side() {
    let sent: [(usize, &[u8]); 5] = [
        (CLIENT, b"PUB ask back 0\r\n\r\n"),
        (SERVER, b"MSG ask 1 back 0\r\n\r\n"),
        (CLIENT, b"PUB back 0\r\n\r\n"),
        (SERVER, b"MSG back 2 0\r\n\r\n"),
        (SERVER, b"MSG back 2 0\r\n\r\n"),
    ];
    let requests: Vec<_> = objects(&capture_of(&sent)).0.iter().map(|it| it.get("nats.request.in").cloned()).collect();
    assert_eq!(json!(requests), json!([null, null, 5, 4, null]));
}

#[test]
fn subjects_are_selected_by_wildcard() {
    let select = |wanted: &[&str]| {
        let subjects = wanted.iter().map(|subject| subject.as_bytes().into()).collect();
        brief_with(&sample(), &Settings { subjects, ..Settings::default() }).0
    };
    assert_eq!(select(&["orders.*.created"]), ["PUB orders.eu.created reply=_INBOX.1 bytes=5"]);
    assert_eq!([select(&["orders.>", "menu"]).len(), select(&[">"]).len(), select(&["*"]).len()], [3, 6, 2]);
    assert!(select(&["_INBOX.1"])[0].contains("latency="));
}

#[test]
fn secrets_appear_in_no_form_and_to_no_filter_unless_asked_for() {
    let sent = [
        r#"CONNECT {"pass":"hush","AUTH_TOKEN":"hush","jwt":"hush","sig":"hush","nkey":"hush","proxy_sig":"hush"}"#,
        r#"connect{"p\u0061ss":["hush"],"password":"hush","in":[{"token":"hush"}],"name":"nats://ann:hush@host"}"#,
        r#"CONNECT {"pass":"hush""#,
        r#"CONNECT ["hush"]"#,
        "HPUB a 33 33\r\nNATS/1.0\r\nauthorization: hush\r\n\r\n",
        "PUB $SYS.REQ.USER.AUTH 4\r\nhush",
        r#"CONECT {"pass":"hush"}"#,
    ];
    let capture = capture_of(&[(CLIENT, (sent.join("\r\n") + "\r\n").as_bytes())]);
    for form in FORMS {
        let (output, warnings) = dissect(&capture, &Settings { form, ..Settings::default() });
        assert!(!(output + &warnings).contains("hush"), "{form:?}");
    }
    let fields = ["connect.pass", "connect.in.token", "features.unreadable", "header", "header.value", "payload"];
    let filter = fields.map(|field| format!("nats.{field} contains hush")).join(" or ");
    for (shows_secrets, count) in [(false, 0), (true, 14)] {
        let filter = Some(Filter::parse(&filter).unwrap());
        let output = dissect(&capture, &Settings { form: Form::Json, filter, shows_secrets, ..Settings::default() }).0;
        assert_eq!((output.matches("hush").count(), output.is_empty()), (count, !shows_secrets));
    }
}

#[test]
fn control_bytes_are_escaped_in_every_form() {
    let capture = capture_of(&[
        (CLIENT, b"CONNECT {\"name\":\"\\u001b[2J\",\"\\u009b\":\"\x7f\xff\"}\r\n"),
        (CLIENT, b"HPUB a\x1b\xff r\x07 19 22\r\nNATS/1.0\r\n\x1b: \xc2\x9b\r\n\r\n\0\xff\x1b\r\n"),
        (SERVER, b"-ERR '\x1b]0;x\x07'\r\n"),
    ]);
    // `dissect` itself asserts that no control character is printed.
    let [summary, tree, ..] = FORMS.map(|form| printed(&capture, form));
    assert!(summary.contains(r"HPUB a\x1b\xff reply=r\x07"), "{summary}");
    assert!(tree.contains("nats.payload:\n        00000000  00 ff 1b "), "{tree}");
    let message = &objects(&capture).0[1];
    assert_eq!([&message["nats.subject"], &message["nats.payload.base64"]], ["a\x1b\u{fffd}", "AP8b"]);
}

#[test]
fn options_of_countless_objects_are_not_parsed() {
    for (count, key) in [(9_000, "nats.info.a"), (11_000, "nats.features.unreadable")] {
        let info = format!("INFO {{\"a\":[{}0]}}\r\n", "{},".repeat(count));
        assert!(objects(&capture_of(&[(SERVER, info.as_bytes())])).0[0].contains_key(key), "{count}");
    }
}

#[test]
fn stats_sum_up_by_operation_subject_and_connection() {
    let text = printed(&sample(), STATS);
    let rows: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let wire_bytes: usize = crate::tools::dissect::fuzz::CONVERSATION.iter().map(|sent| sent.1.len()).sum();
    for expected in [
        "PUB 2 2 0 55".into(),
        format!("(total) 13 7 6 {wire_bytes}"),
        "_INBOX.1 1 0 1 6".into(),
        "(others) 3 3 0 51".into(),
        format!("10.0.0.1:50000 -> 10.0.0.2:4222 (stream 0) 13 7 6 {wire_bytes}"),
    ] {
        assert!(rows.contains(&expected), "{expected} in {text}");
    }
    assert!(text.contains("Replies: 1, with latency p50 0.00200"), "{text}");
    let json = printed(&sample(), Form::Stats { top: 0, as_json: true });
    let rows: Vec<serde_json::Value> = json.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.iter().filter(|row| row["table"] == "subject").count(), 5);
}

#[test]
fn the_manual_names_every_field() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/dissect.md")).unwrap();
    for name in crate::tools::dissect::fields::names() {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}
