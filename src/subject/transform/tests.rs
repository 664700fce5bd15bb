use fastrand::Rng;

use super::*;
use crate::subject::{filter_matches, is_valid_literal};

fn applied(transform: &Transform, subject: &str) -> String {
    let mut out = b"kept:".to_vec();
    transform.apply(subject.as_bytes(), &mut Rng::with_seed(1), &mut out);
    String::from_utf8(out).unwrap().strip_prefix("kept:").unwrap().into()
}

#[test]
fn each_function_gives_what_nats_server_gives() {
    for (source, destination, subject, expected) in [
        ("a", "b.$x.{{}}", "a", "b.$x.{{}}"),
        ("a.*.*", "$2.b.{{ Wildcard (1) }}.$2", "a.x.y", "y.b.x.y"),
        ("a.*.>", "b.>", "a.x.y.z", "b.y.z"),
        (">", "b.>", "x.y", "b.x.y"),
        ("a.*", "$0", "a.x", "a"),
        ("*", "{{splitFromLeft(1,3)}}", "12345", "123.45"),
        ("*", "{{SplitFromRight(1, 3)}}", "12345", "12.345"),
        ("*", "{{slicefromleft(1,2)}}", "12345", "12.34.5"),
        ("*", "{{sliceFromRight(1,2)}}", "12345", "1.23.45"),
        ("*", "{{sliceFromRight(1,2)}}", "1234", "12.34"),
        ("*", "{{left(1,2)}}.{{Right(1,2)}}", "12345", "12.45"),
        ("*", "{{left(1,5)}}.{{splitFromLeft(1,0)}}.{{right(1,-1)}}", "12345", "12345.12345.12345"),
        ("*", "{{split(1,-)}}", "-a--b-", "a.b"),
        ("*", "{{split(1, ab)}}", "1ab2a3", "1.2a3"),
        ("*", "{{split(1,)}}", "aé€", "a.é.€"),
        ("*", "{{partition(0,1)}}.{{random(0)}}.{{random(1)}}", "x", "0.0.0"),
        // FNV-1a gives 0xbf9cf968 for "foobar" and 0xe40c292c for "a".
        ("*.*", "{{partition(1000,2,1)}}", "bar.foo", "720"),
        ("*", "{{partition(1000)}}", "a", "220"),
    ] {
        assert_eq!(applied(&Transform::new(source, destination).unwrap(), subject), expected, "{destination}");
    }
}

#[test]
fn the_partition_of_a_literal_source_is_that_of_the_whole_subject() {
    assert_eq!(applied(&Transform::new("a", "{{partition(1000,7)}}").unwrap(), "a"), "220");
}

#[test]
fn random_reaches_every_number_below_its_count() {
    let (transform, mut rng, mut out) = (Transform::new("a", "{{random(3)}}").unwrap(), Rng::with_seed(1), Vec::new());
    (0..100).for_each(|_| transform.apply(b"a", &mut rng, &mut out));
    out.sort_unstable();
    out.dedup();
    assert_eq!(out, b"012");
}

#[test]
fn a_destination_must_suit_its_source() {
    use TransformError::{Arguments, Function, Rest, Star, Subject, Wildcard};
    for (source, destination, error) in [
        ("a", "", Subject),
        ("a", "b c", Subject),
        ("a.>", ">.b", Subject),
        ("a.*", "b.*", Star),
        ("a.>", "b", Rest),
        ("a.*", "b.>", Rest),
        ("a", "b.$1", Wildcard(2)),
        ("a.*", "{{partition(2,1,2)}}", Wildcard(1)),
        ("a.*", "{{LEFT(1,1)}}", Function(1)),
        ("a.*", "{{wildcard}}", Function(1)),
        ("a.*", "{{wildcard()}}", Arguments(1)),
        ("a.*", "{{wildcard(1,1)}}", Arguments(1)),
        ("a.*", "{{split(1,a b)}}", Arguments(1)),
        ("a.*", "{{partition(2147483648)}}", Arguments(1)),
    ] {
        assert_eq!(Transform::new(source, destination), Err(error), "{destination}");
    }
    for destination in ["b.$1", "b.*.{{left(2,1)}}", "b.*.*.{{random(2)}}"] {
        assert_eq!(Transform::strict("a.*.*", destination), Err(TransformError::Irreversible), "{destination}");
    }
}

#[test]
fn an_import_is_reversed_as_in_nats_server() {
    for (source, destination, local, remote) in [
        ("a.*.>", "b.c.*.>", "b.c.1.2.3", "a.1.2.3"),
        ("a.*.*", "$2.b.{{wildcard(1)}}", "1.b.2", "a.2.1"),
        ("*.*.*", "$2.$3.$1", "1.2.3", "2.3.1"),
    ] {
        let reverse = Transform::strict(source, destination).unwrap().reverse(source).unwrap();
        assert_eq!(applied(&reverse, local), remote, "{destination}");
    }
    let doubled = Transform::strict("a.*", "b.$1.$1").unwrap();
    assert_eq!(
        (doubled.destination_filter().as_str(), doubled.reverse("a.*")),
        ("b.*.*", Err(TransformError::Irreversible))
    );
}

#[test]
fn whatever_is_accepted_turns_a_valid_subject_into_one() {
    let pieces = ["b", "*", ">", "$1", "$2", "$0", "{{partition(3,2)}}", "{{sliceFromRight(1,2)}}", "{{split(2,y)}}"];
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let (source, subject) = [("a.*.*", "a.xyz.xyz"), ("*.b.*.>", "x.b.xyyz.c.d")][rng.usize(..2)];
        let destination = (0..rng.usize(1..4)).map(|_| pieces[rng.usize(..pieces.len())]).collect::<Vec<_>>().join(".");
        if let Ok(transform) = Transform::new(source, &destination) {
            assert!(is_valid_literal(applied(&transform, subject).as_bytes()), "seed {seed}");
        }
        if let Ok(transform) = Transform::strict(source, &destination) {
            let result = applied(&transform, subject);
            assert!(filter_matches(transform.destination_filter().as_bytes(), result.as_bytes()), "seed {seed}");
        }
    }
}
