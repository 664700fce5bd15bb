//! What a store takes of the allocator: a subject stays within its bound and gives its memory back, and a memory
//! stream's own measure is close to the truth. `--nocapture` shows the figures.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use corelay::internals::{Content, Store, StreamSeq};

const SUBJECTS: u64 = 15_000;
/// Besides its text.
const BYTES_PER_SUBJECT_MAX: i64 = 150;

type SubjectOf = fn(u64) -> String;

thread_local! {
    static HELD_BYTES: Cell<i64> = const { Cell::new(0) };
}

struct Counting;

/// What glibc takes for a block: a word more than was asked for, in steps of 16 bytes, and 32 at least.
fn taken_bytes(layout: Layout) -> i64 {
    (layout.size() + 8).next_multiple_of(16).max(32) as i64
}

// SAFETY: every call goes on to the system's allocator. Growing a block goes through `alloc` and `dealloc` too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD_BYTES.set(HELD_BYTES.get() + taken_bytes(layout));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD_BYTES.set(HELD_BYTES.get() - taken_bytes(layout));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn append(store: &mut Store, subject: &str, id: &str, payload_len: usize) {
    let (subject, headers) = (subject.as_bytes(), id.as_bytes());
    let content = Content { subject, headers, payload: &vec![0; payload_len], id: 0..id.len() };
    store.append(Default::default(), content, store.find_subject(subject));
}

fn remove_all_but_one_in(store: &mut Store, period: u64) {
    for seq in (1..=store.totals().last_seq.0).filter(|&seq| !scrambled(seq).is_multiple_of(period)) {
        store.find(StreamSeq(seq)).unwrap().inspect(|found| store.remove(found));
    }
}

fn scrambled(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24
}

/// The bytes held when the store is full, with a half and a tenth of its messages, and with none; and its subjects then.
fn held_while_emptying(subject_of: impl Fn(u64) -> String) -> [(i64, i64); 4] {
    let (before, mut store) = (HELD_BYTES.get(), Store::in_memory());
    (0..SUBJECTS).for_each(|number| append(&mut store, &subject_of(number), "", 0));
    [1, 2, 10, u64::MAX].map(|period| {
        remove_all_but_one_in(&mut store, period);
        (HELD_BYTES.get() - before, store.subject_count() as i64)
    })
}

#[test]
fn a_subject_of_any_shape_takes_under_150_bytes_and_its_text_and_gives_them_back() {
    let shapes: [(&str, SubjectOf); 5] = [
        ("short", |number| format!("s.{number:05}")),
        ("entities", |number| format!("orders.{:05}.{}", number / 3, ["new", "pay", "end"][number as usize % 3])),
        ("random", |number| format!("$KV.bucket.{:010x}.{:010x}", scrambled(number), scrambled(!number))),
        ("binary", |number| format!("{number:014b}").replace('0', "a.").replace('1', "b.") + "z"),
        ("deep", |number| format!("s.{:010x}{}", scrambled(number), ".x".repeat(200))),
    ];
    for (name, subject_of) in shapes {
        // The same messages on one subject take all that is not the subjects'.
        let (of_many, of_one) = (held_while_emptying(subject_of), held_while_emptying(|_| subject_of(0)));
        let [all, half, tenth, none] = std::array::from_fn(|stage| of_many[stage].0 - of_one[stage].0);
        let each = [all / of_many[0].1, half / of_many[1].1, tenth / of_many[2].1];
        let text_len = subject_of(0).len() as i64;
        println!("{name}, {text_len} B of text: {each:?} B each of all, a half and a tenth; {none} B with none");
        assert!(each[0].max(each[1]) < BYTES_PER_SUBJECT_MAX + text_len, "{name}: {each:?}");
        assert!(tenth < all / 6 && none < 64 << 10, "{name}: {all}, {tenth} and {none}");
    }
}

#[test]
fn a_memory_stream_knows_what_it_takes() {
    for (subjects, has_ids, payload_len) in [(1, false, 1), (u64::MAX, false, 1), (100, true, 20), (100, false, 1000)] {
        let (before, mut store) = (HELD_BYTES.get(), Store::in_memory());
        for number in 0..SUBJECTS {
            let id = if has_ids { format!("id-{number}") } else { String::new() };
            append(&mut store, &format!("a.rather.long.subject.{}", number % subjects), &id, payload_len);
        }
        for period in [1, 3] {
            remove_all_but_one_in(&mut store, period);
            let (held, measured, counted) = (HELD_BYTES.get() - before, store.memory_bytes(), store.totals().bytes);
            println!("{held} B held, {measured} B measured, {counted} B counted");
            assert!(measured.abs_diff(held as u64) < measured / 20, "{held} B are held, and {measured} B measured");
        }
    }
}
