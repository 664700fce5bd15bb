use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value as Json, json};

use super::*;
use crate::config::Memory;

fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(value) => json!(value),
        Value::Integer(value) | Value::Size(value, _) => json!(value),
        Value::Float(value) => json!(value),
        Value::Date(value) => json!({ "seconds": value.as_second() }),
        Value::Text(text) => json!(text),
        Value::Array(members) => members.iter().map(|member| to_json(member)).collect(),
        Value::Map(entries) => entries.iter().map(|entry| (entry.key.clone(), to_json(&entry.value))).collect(),
        Value::Argument(_) => unreachable!("files hold no arguments"),
    }
}

fn read_with(text: impl Into<Vec<u8>>, source: Memory) -> Result<Json, String> {
    let entries = read(Path::new("etc/f"), &source.with_file("etc/f", text));
    entries.map(|entries| to_json(&Value::Map(entries))).map_err(|problem| problem.to_string())
}

#[track_caller]
fn tree(text: &str) -> Json {
    read_with(text, Memory::default()).unwrap()
}

#[track_caller]
fn assert_refused(result: Result<Json, String>, place: &str, cause: &str) {
    let problem = result.unwrap_err();
    assert!(problem.starts_with(&format!("{place}: ")) && problem.contains(cause), "{problem}");
}

#[test]
fn a_value_has_the_type_that_its_shape_suggests() {
    for (text, expected) in [
        ("Yes", json!(true)),
        ("OFF", json!(false)),
        ("'true'", json!("true")),
        ("-12", json!(-12)),
        ("-9223372036854775808", json!(i64::MIN)),
        ("2M", json!(2_000_000)),
        ("8Ki", json!(8192)),
        ("-1kb", json!(-1024)),
        ("1GiB", json!(1 << 30)),
        ("7eb", json!(7i64 << 60)),
        ("2.5", json!(2.5)),
        ("1970-01-02T00:00:00Z", json!({ "seconds": 86400 })),
        ("12monkeys", json!("12monkeys")),
        ("5ms", json!("5ms")),
        ("1.5s", json!("1.5s")),
        ("127.0.0.1:4222", json!("127.0.0.1:4222")),
        ("127.0.0.1#note", json!("127.0.0.1")),
        ("-1//note", json!(-1)),
        ("1#x", json!("1#x")),
        ("a#b//c:d=e$f", json!("a#b//c:d=e$f")),
        ("word'", json!("word")),
        (r"tru\x65", json!("true")),
        (r#""a \"b\"\t\\ \x41\xc3\xa9 # c""#, json!("a \"b\"\t\\ Aé # c")),
        (r"'a\t\\b'", json!(r"a\t\\b")),
        ("\"$HOME\"", json!("$HOME")),
        ("$2a$11$abc/d.e", json!("$2a$11$abc/d.e")),
        ("(\n  one )\n  )\n)", json!("\n  one )\n  )\n")),
        ("[1,2]", json!([1, 2])),
        ("[ # c\n a\n\n [], // c\n {b 1}, ]", json!(["a", [], { "b": 1 }])),
        ("{ a:\n 1; 'b c' = 2, }", json!({ "a": 1, "b c": 2 })),
    ] {
        for end in ["", "\n", "\r\n"] {
            assert_eq!(tree(&format!("k: {text}{end}")), json!({ "k": expected }), "{text}");
        }
    }
}

#[test]
fn separators_line_ends_and_outer_braces_are_free() {
    for text in [
        "a=1;b:2",
        "a 1, b\t2,",
        "\u{feff}# c\r\na : 1 // c\r\n\r\n\u{feff}b\u{a0}=\u{a0}2\r\n",
        "a: 1\rb: 2\r",
        "a\n1\nb\n= 2",
        "{\"a\":1,\"b\":\n2}",
        "{ a: 1 }\nb: 2\n}\n",
        "a: 0, b: 2, a: 1",
    ] {
        assert_eq!(tree(text), json!({ "a": 1, "b": 2 }), "{text:?}");
    }
}

#[test]
fn a_syntax_error_names_its_line_and_cause() {
    for (text, cause) in [
        ("a:\nb: 1", "\"a\" has no value"),
        ("a { b: }", "\"b\" has no value"),
        ("a", "has no value"),
        ("a: b c", "needs quotes"),
        ("= 1", "expected a key, found '='"),
        ("a: [x, y}", "expected ',', ']'"),
        ("a: [x,, y]", "expected a value"),
        ("a: [x\n\n", "this [ is never closed"),
        ("a {\n b: 1\n", "this { is never closed"),
        ("{\n b: 1\n", "this { is never closed"),
        ("}\na: 1", "closes nothing"),
        ("a{\n}", "needs a space"),
        ("a: \"x\n\n", "this \" is never closed"),
        ("'a: 1\n", "this ' is never closed"),
        ("a: (x\n) \n", "this ( is never closed"),
        (r#"a: "C:\data""#, "after a backslash"),
        (r#"a: "\x+1""#, "two hexadecimal digits"),
        (r#"a: "\xff""#, "not UTF-8"),
        ("a: 9223372036854775808", "out of range"),
        ("a: 8EB", "out of range"),
        ("a: 2025-02-30T00:00:00Z", "not a date"),
        ("a: $b\nb: 1", "variable \"$b\" is set neither"),
        ("a: ${b}", "without braces"),
        ("include \n", "expected a file"),
        ("include gone", "cannot include etc/gone"),
        ("a: \0", "NUL"),
    ] {
        assert_refused(read_with(format!("z: 'two\r\nlines'\r\n{text}"), Memory::default()), "etc/f:3", cause);
    }
}

#[test]
fn utf16_is_read_and_other_encodings_are_refused() {
    assert_eq!(read_with(b"\xff\xfea\0:\x001\0", Memory::default()), Ok(json!({ "a": 1 })));
    assert_refused(read_with(b"a\0:\0", Memory::default()), "etc/f:1", "save the text as UTF-8");
    assert_refused(read_with(b"a: 1\n# caf\xe9", Memory::default()), "etc/f:2", "not UTF-8");
}

#[test]
fn a_variable_comes_from_the_nearest_block_and_then_the_environment() {
    let source = || {
        let variables = [("V", "env"), ("v", "4KB\n"), ("LIST", "[$V, 'a b']"), ("NONE", ""), ("TWO", "a b")];
        variables.into_iter().fold(Memory::default(), |source, (name, text)| source.with_variable(name, text))
    };
    assert_eq!(
        read_with("a: $V, V: out, m { b: $V, V: in, c: [{d: $V}] }, e: [$V, $v, $LIST, $NONE]", source()).unwrap(),
        json!({ "a": "env", "V": "out", "m": { "b": "out", "V": "in", "c": [{ "d": "in" }] },
                "e": ["out", 4096, ["env", "a b"], ""] })
    );
    assert_refused(read_with("\na: $TWO", source()), "etc/f:2", "\"$TWO\": expected one value");
    assert_refused(read_with("a: $A", source().with_variable("A", "[$A]")), "etc/f:1", "refers to itself");
}

#[test]
fn an_include_is_read_in_place_from_beside_its_file() {
    let source = || {
        Memory::default()
            .with_file("etc/d/one", "a: 2, b: 2, INCLUDE '../two'")
            .with_file("etc/two", "T: 3")
            .with_file("etc/needy", "\nx: $a")
    };
    assert_eq!(
        read_with("a: 1\ninclude ./d/one\nb: $T\nm { include \"/two\" }\ninclude: 5", source()).unwrap(),
        json!({ "a": 2, "b": 3, "T": 3, "m": { "T": 3 }, "include": 5 })
    );
    assert_refused(read_with("a: 1\ninclude needy", source()), "etc/needy:2", "is set neither");
}

#[test]
fn includes_are_bounded() {
    let looping = Memory::default().with_file("etc/g", "\ninclude ../etc/./f");
    assert_refused(read_with("include g", looping), "etc/g:2", "form a loop");
    let chain = |repeats: usize, length: usize| {
        let source = Memory::default().with_file(&format!("etc/{length}"), "");
        let link = |n: usize| format!("include '{}';", n + 1).repeat(repeats);
        read_with(link(0), (1..length).fold(source, |source, n| source.with_file(&format!("etc/{n}"), link(n))))
    };
    assert_eq!(chain(1, CHAIN_MAX - 1), Ok(json!({})));
    assert_refused(chain(1, CHAIN_MAX), "etc/15:1", "16 files deep");
    assert!(chain(10, 10).unwrap_err().contains("more than 10000 files"));
    let large = Memory::default().with_file("etc/g", vec![b'#'; INPUT_BYTES_MAX]);
    assert_refused(read_with("include g", large), "etc/f:1", "larger than 64 MiB");
}

#[test]
fn nesting_and_expansion_are_bounded_through_variables_too() {
    let nest = |depth: usize, inner: &str| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
    let read = |text: String| read_with(text, Memory::default());
    assert!(read(format!("a: {}", nest(NESTING_MAX, "1"))).is_ok());
    assert_refused(read(format!("a: {}", nest(NESTING_MAX + 1, "1"))), "etc/f:1", "64 deep");
    assert_refused(read("a {".repeat(100_000)), "etc/f:1", "64 deep");
    assert_refused(read(format!("a: 1\n{}", "a: {b: $a}\n".repeat(100))), "etc/f:66", "64 deep");
    assert_refused(read(format!("a: 1; {}", "a: [$a, $a];".repeat(60))), "etc/f:1", "expands to more than");
    let chain =
        (0..20).fold(Memory::default(), |source, n| source.with_variable(&format!("V{n}"), format!("$V{}", n + 1)));
    assert_refused(read_with("a: $V0", chain), "etc/f:1", "16 deep");
}

fn any_tree() -> impl Strategy<Value = Json> {
    let leaf = prop_oneof![
        any::<bool>().prop_map(Json::from),
        any::<i64>().prop_map(Json::from),
        (-4000..4000).prop_map(|quarters| json!(f64::from(quarters) / 4.0)),
        "[ -~é\t\n]{0,8}".prop_map(Json::from),
    ];
    let map = |value| prop::collection::btree_map("[a-zA-Z_][a-z_.*>]{0,4}", value, 0..4).prop_map(Json::from_iter);
    let value = leaf.prop_recursive(4, 32, 4, move |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..4).prop_map(Json::from), map(inner)]
    });
    map(value.boxed())
}

/// Writes a tree in any of the spellings that the syntax allows.
fn spell(value: &Json, rng: &mut fastrand::Rng) -> String {
    const ENDS: [&str; 5] = [",", "\n", " ,\r\n", " # a } note\n", "\t// a \" note\r\n\n"];
    match value {
        Json::Bool(true) => rng.choice(["true", "Yes", "ON"]).unwrap().into(),
        Json::String(text) if !text.contains('\'') && rng.bool() => format!("'{text}'"),
        Json::Array(members) => {
            format!("[{}]", members.iter().map(|member| spell(member, rng) + ENDS[rng.usize(..5)]).collect::<String>())
        }
        Json::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| {
                let mark = rng.choice(["", "\"", "'"]).unwrap();
                let separator = rng.choice([":", "=", " ", " : ", "\t= "]).unwrap();
                let end = rng.choice(ENDS.into_iter().chain([";"]).collect::<Vec<_>>()).unwrap();
                format!("{mark}{key}{mark}{separator}{}{end}", spell(value, rng))
            });
            format!("{{{}}}", entries.collect::<String>())
        }
        _ => value.to_string(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_spelling_of_a_tree_reads_as_that_tree(expected in any_tree(), seed in any::<u64>()) {
        let spelled = spell(&expected, &mut fastrand::Rng::with_seed(seed));
        for text in [&spelled, &spelled[1..spelled.len() - 1], &expected.to_string(), &format!("{expected:#}")] {
            prop_assert_eq!(read_with(text, Memory::default()), Ok(expected.clone()), "{}", text);
        }
    }

    #[test]
    fn damaged_text_reads_or_is_refused_at_a_line_that_exists(tree in any_tree(), seed in any::<u64>()) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut text = spell(&tree, &mut rng).into_bytes();
        for _ in 0..8 {
            let at = rng.usize(..text.len());
            text[at] = *rng.choice(b"{}[]()\"'\\$#/:=,;\n x1-.\xc3").unwrap();
            let lines = 1 + text.iter().filter(|byte| b"\r\n".contains(byte)).count();
            if let Err(problem) = read_with(text.clone(), Memory::default()) {
                let line: usize = problem.split(':').nth(1).unwrap().parse().unwrap();
                prop_assert!((1..=lines).contains(&line) && !problem.contains('\n'), "{}", problem);
            }
        }
    }
}
