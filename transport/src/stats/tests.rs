use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::layout::{Layout, MAGIC, ROWS, VERSION};
use super::*;
use crate::events::{Peer, Role};

fn endpoint(counters: &Counters) -> Row {
    let row = counters.row();
    row.show_as_endpoint(&Label {
        node: None,
        role: Role::Server,
        name: "x".repeat(255),
        address: "shm://a".into(),
        lane: Some(0),
    });
    row
}

fn peer(counters: &Counters, endpoint: &Row, name: &str) -> Row {
    let row = counters.row();
    row.show_as_peer(
        endpoint,
        &Peer {
            role: Role::Client,
            remote: name.into(),
            local: name.into(),
            stream: None,
            name: None,
            is_shm: true,
        },
    );
    row
}

fn outside(counters: &Counters) -> Vec<Stats> {
    read_foreign(counters.file()).unwrap().stats
}

/// A file of `len` bytes with this magic and version.
fn forged(len: usize, start: [u64; 2], seals: SealFlags) -> File {
    let file = File::from(memfd_create("forged", MemfdFlags::ALLOW_SEALING).unwrap());
    file.write_all_at(start.map(u64::to_ne_bytes).as_flattened(), 0)
        .unwrap();
    file.set_len(len as u64).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file
}

#[test]
fn an_endpoint_keeps_the_totals_of_its_departed_peers_but_not_their_lag() {
    let counters = Counters::new().unwrap();
    let server = endpoint(&counters);
    let [slow, quick] = ["slow", "quick"].map(|name| peer(&counters, &server, name));
    for (row, amount) in [(&server, 0), (&slow, 10), (&quick, 2)] {
        row.add(Counter::Repairs, amount + 1);
        row.set(Counter::Lag, amount);
    }
    let figures = || -> Vec<_> {
        outside(&counters)
            .iter()
            .map(|row| (row.repairs, row.lag))
            .collect()
    };
    assert_eq!(figures(), [(15, 10), (11, 10), (3, 2)]);
    assert_eq!(
        (outside(&counters)[1].name.len(), outside(&counters)[1].lane),
        (255, Some(0))
    );

    slow.hide();
    slow.add(Counter::Repairs, 1);
    assert_eq!(figures(), [(16, 2), (3, 2)]);
    drop(slow);
    let _reuses_its_row = peer(&counters, &server, "new");
    assert_eq!(figures(), [(16, 2), (3, 2), (0, 0)]);
    server.hide();
    assert_eq!(figures(), []);
}

#[test]
fn while_peers_come_and_go_labels_are_whole_and_totals_never_fall() {
    let (counters, is_done) = (Counters::new().unwrap(), AtomicBool::new(false));
    let server = endpoint(&counters);
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            let names = (b'a'..=b'z').map(|message| char::from(message).to_string().repeat(200));
            for (count, name) in names.cycle().take(100_000).enumerate() {
                peer(&counters, &server, &name).add(Counter::Repairs, 1);
                if count % 16 == 0 {
                    std::thread::yield_now();
                }
                if is_done.load(Relaxed) {
                    return;
                }
            }
        });
        let mut total = 0;
        for _ in (0..200_000).take_while(|_| !churn.is_finished()) {
            let rows = outside(&counters);
            assert!(
                rows[0].repairs >= total,
                "{} after {total}",
                rows[0].repairs
            );
            total = rows[0].repairs;
            for Peer { remote, local, .. } in rows.into_iter().filter_map(|row| row.peer) {
                assert_eq!([&remote, &local], [&remote[..1].repeat(200); 2]);
            }
        }
        is_done.store(true, Relaxed);
    });
}

#[test]
fn rows_that_do_not_fit_are_reported_and_still_add_to_the_totals_when_they_leave() {
    let counters = Counters::new().unwrap();
    let server = endpoint(&counters);
    let _filling: Vec<_> = (1..ROWS).map(|_| counters.row()).collect();
    let extra = peer(&counters, &server, "extra");
    assert!(server.take_shortage().is_none());
    let warnings = [(); 2].map(|()| extra.take_shortage().map(|it| it.to_string()));
    assert!(matches!(warnings, [Some(first), None] if first.contains("limit of 65536")));
    extra.add(Counter::Repairs, 7);
    assert_eq!(read_foreign(counters.file()).unwrap().rows_missing, 1);
    drop(extra);
    let after = read_foreign(counters.file()).unwrap();
    assert_eq!((after.rows_missing, after.stats[0].repairs), (0, 7));
}

#[test]
fn whoever_is_handed_the_file_cannot_change_it() {
    let counters = Counters::new().unwrap();
    let file = counters.file();
    assert!(file.write_at(b"x", 0).is_err() && file.set_len(0).is_err());
    assert!(memmap2::MmapRaw::map_raw(file).is_err());
}

#[test]
fn other_versions_and_files_that_could_fault_are_refused() {
    let (len, ours) = (size_of::<Layout>(), [MAGIC, VERSION]);
    let refusal = |file: File| read_foreign(&file).unwrap_err().to_string();
    assert!(
        refusal(forged(16, [MAGIC, 9], SealFlags::SHRINK))
            .contains("format 9 and this reader's have 3")
    );
    for file in [
        forged(len, ours, SealFlags::empty()),
        forged(len - 1, ours, SealFlags::SHRINK),
        forged(3, ours, SealFlags::SHRINK),
        forged(len, [0, VERSION], SealFlags::SHRINK),
        File::open("/dev/null").unwrap(),
    ] {
        assert!(refusal(file).contains("not a file of counters"));
    }
    let stuck_in_a_change = forged(len, ours, SealFlags::SHRINK);
    stuck_in_a_change
        .write_all_at(&1_u64.to_ne_bytes(), 16)
        .unwrap();
    assert!(refusal(stuck_in_a_change).contains("try again"));
}

#[test]
fn nonsense_in_the_file_causes_no_panic_and_no_control_characters() {
    let mut random = fastrand::Rng::with_seed(1);
    let file = forged(size_of::<Layout>(), [MAGIC, VERSION], SealFlags::SHRINK);
    // Small numbers make valid states, roles and ids often enough.
    let word = |_| {
        if random.bool() {
            random.u64(..4)
        } else {
            random.u64(..)
        }
        .to_ne_bytes()
    };
    let nonsense: Vec<u8> = (0..size_of::<Layout>() / 8 - 4).flat_map(word).collect();
    file.write_all_at(&u64::MAX.to_ne_bytes(), 24).unwrap();
    file.write_all_at(&nonsense, 32).unwrap();
    let rows = read_foreign(&file).unwrap().stats;
    assert!(rows.iter().any(|row| row.peer.is_some()));
    for Stats {
        name,
        address,
        peer,
        ..
    } in rows
    {
        let peer = peer
            .map(|peer| peer.remote + &peer.local)
            .unwrap_or_default();
        assert!(!(name + &address + &peer).contains(char::is_control));
    }
}
