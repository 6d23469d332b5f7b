//! `verbus archive`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use verbus::{Context, ErrorKind, Event};
use verbus_archive::{Archive, Compression};
use verbus_proto::units::parse_duration;

use crate::flags::positive_size;
use crate::notice::{Progress, Tally, notice};
use crate::session::{advertise_place, report};
use crate::status::{Done, Failure, Outcome};
use crate::{address, stop};

/// How soon Ctrl-C is noticed.
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Store every stream of an address in a folder, and serve their history
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus archive shm://feed /var/lib/feed --serve tcp://0.0.0.0:7100 --keep-age 7d
  verbus sub shm://feed '>' --archive tcp://127.0.0.1:7100 --from start")]
pub struct Args {
    /// Where the publisher listens, such as shm://NAME or rdma://HOST:PORT[,HOST:PORT...]. With
    /// ?listen=subscriber, where to listen
    address: String,

    /// The archive's folder. It is made if need be, and otherwise continued
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    /// Serve history and confirmations here, on any unicast fabric
    #[arg(long, value_name = "ADDRESS2")]
    serve: Option<String>,

    /// Where another archive of the same streams serves, to fetch what this one missed. Repeatable
    #[arg(long = "archive", value_name = "PEER")]
    peers: Vec<String>,

    /// Delete the oldest segments beyond this size, such as 100GiB
    #[arg(long, value_name = "BYTES", value_parser = positive_size)]
    keep_size: Option<u64>,

    /// Delete segments beyond this age, such as 12h or 7d
    #[arg(long, value_name = "AGE", value_parser = age)]
    keep_age: Option<Duration>,

    /// Compress with lz4, zstd or none
    #[arg(long, value_name = "METHOD", default_value = "none")]
    compress: Compression,

    /// Begin a new segment at this size [default: 64MiB, or an eighth of --keep-size if less]
    #[arg(long, value_name = "BYTES", value_parser = positive_size)]
    segment_size: Option<u64>,

    /// Stop when the publisher ends its stream; with several, when all have
    #[arg(long)]
    until_end: bool,
}

fn age(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text).ok_or("it takes a number and a unit, such as 90min, 12h or 7d")
}

pub fn run(args: Args) -> Outcome {
    stop::catch()?;
    let mut archive = Archive::new(&args.folder)
        .peers(args.peers)
        .compression(args.compress);
    archive = args.serve.iter().cloned().fold(archive, Archive::serve);
    archive = args
        .keep_size
        .into_iter()
        .fold(archive, Archive::keep_bytes);
    archive = args.keep_age.into_iter().fold(archive, Archive::keep_for);
    archive = args
        .segment_size
        .into_iter()
        .fold(archive, Archive::segment_bytes);
    if args.until_end {
        archive = archive.until_end();
    }
    let folder = std::path::absolute(&args.folder)
        .unwrap_or(args.folder)
        .display()
        .to_string();
    let has_file_error = Arc::new(AtomicBool::new(false));
    let archive = archive.on_event({
        let has_file_error = Arc::clone(&has_file_error);
        move |event| match event {
            Event::Warning(cause) if cause.to_string().starts_with(&folder) => {
                has_file_error.store(true, Relaxed);
                notice!("error: {cause}");
            }
            event => report(&event),
        }
    });

    let (archive, started) = (
        archive.start(&Context::new()?, &args.address)?,
        Instant::now(),
    );
    if address::is_fan_in(&args.address) {
        notice!("listening on {}", archive.address());
        advertise_place(archive.address(), &args.address);
    }
    if let Some(served) = archive.served_address() {
        notice!("serving history on {served}");
        advertise_place(served, args.serve.as_deref().unwrap_or_default());
    }
    let progress = Progress::new(None);
    let has_ended = loop {
        match archive.wait(LOOK_EVERY) {
            Ok(false) if stop::check().is_ok() => progress.show(0, archive.totals().messages),
            waited => break waited != Ok(false),
        }
    };
    drop(progress);
    let (stopped, totals) = (archive.stop_recording(), archive.totals());
    let closed = stopped.and(archive.close());
    let verb = if closed.is_ok() { "stored" } else { "received" };
    let received = Tally {
        messages: totals.messages,
        bytes: totals.bytes,
    };
    notice!(
        "{verb} {}, {} lost",
        received.over(started.elapsed()),
        totals.lost
    );
    match closed {
        Err(cause) if cause.kind() == ErrorKind::PeerLost => Err(cause.into()),
        Err(_) => Err(Failure::new("the archive has stopped, as said above")),
        Ok(()) if args.until_end && !has_ended => Err(Failure::Stopped),
        Ok(()) if has_file_error.load(Relaxed) => Ok(Done::WithLoss),
        Ok(()) => Ok(Done::with_lost(totals.lost)),
    }
}
