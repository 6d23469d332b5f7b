//! `verbus replay`.

mod player;
mod source;
mod streams;
mod timeline;
mod unpacker;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use verbus::{Pattern, Position, Start};
use verbus_feeds::{Bound, Counts, Options, Selection, Symbols};

use self::player::Player;
use self::source::{Pass, ReplayFile};
use self::streams::Streams;
use self::timeline::Timeline;
use crate::feed_publisher::{FeedPublisher, Outbound, OwnStream, report_dropped, source_failure};
use crate::flags::{Common, positive, seconds};
use crate::notice::{Progress, notice};
use crate::publishing::SubscriberFlags;
use crate::session::Session;
use crate::status::{Done, Failure, Outcome, Result};
use crate::stop;

/// Publish an ITCH file, a packet capture or a recording, by symbol and at its own pace
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus replay shm://feed day.itch.gz --speed max --wait-for 1
  verbus replay 'rdma+mc://239.1.1.1:7000?iface=ib0' deep.pcap --speed 10 --max-idle 1
  verbus replay shm://test archive/ --from 2026-03-02T14:30:00Z --topic 'itch.ACME'")]
pub struct Args {
    /// Where to listen, such as shm://NAME or rdma://HOST:PORT
    address: String,

    /// ITCH 5.0, pcap, pcapng or a recording, compressed or not; a folder of recordings; - for stdin
    #[arg(default_value = "-")]
    file: PathBuf,

    /// A multiple of the recorded pace, or `max` for no pace
    #[arg(long, value_name = "X|max", default_value = "1", value_parser = speed)]
    speed: f64,

    /// Never pause for longer than this
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    max_idle: Option<Duration>,

    /// Play the file this many times; 0 for until stopped
    #[arg(long = "loop", value_name = "N", default_value_t = 1)]
    passes: u64,

    /// Start at this time, such as 2026-03-02T14:30:00Z, or at this STREAM:NUMBER
    #[arg(long, value_name = "TIME|POSITION", value_parser = bound)]
    from: Option<Bound>,

    /// Stop just before this time or position
    #[arg(long, value_name = "TIME|POSITION", value_parser = bound)]
    to: Option<Bound>,

    /// Send only the topics that fit this. Repeat it for more
    #[arg(long = "topic", value_name = "PATTERN")]
    patterns: Vec<String>,

    /// The destinations in a capture that are one feed, and no others are. Repeat it for each feed
    #[arg(long, value_name = "IP:PORT,...", value_parser = lines)]
    lines: Vec<Lines>,

    /// Replay a capture's packets even where a wrong UDP checksum marks them as damaged
    #[arg(long)]
    ignore_checksums: bool,

    /// The day's ITCH directory, for a feed that starts after it: LOCATE,SYMBOL lines or an ITCH file
    #[arg(long, value_name = "FILE")]
    symbols: Option<PathBuf>,

    #[command(flatten)]
    subscribers: SubscriberFlags,

    #[command(flatten)]
    common: Common,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    match text.eq_ignore_ascii_case("max") {
        true => Ok(f64::INFINITY),
        false => positive(text).or(Err("it takes `max`, or a number above 0 such as 0.5 or 10")),
    }
}

fn bound(text: &str) -> Result<Bound, &'static str> {
    match text.parse() {
        Ok(Start::Position(Position { stream, sequence })) => Ok(Bound::Position {
            stream: stream.get(),
            sequence,
        }),
        Ok(Start::Time(time)) => Ok(Bound::Time(verbus_proto::time::since_1970(time))),
        _ => Err(
            "it takes a time with its zone, such as 2026-03-02T14:30:00Z, or a position such as 00c0ffee00c0ffee:17",
        ),
    }
}

#[derive(Clone)]
struct Lines(Vec<SocketAddr>);

fn lines(text: &str) -> Result<Lines, &'static str> {
    let lines: Result<_, _> = text.split(',').map(|line| line.trim().parse()).collect();
    lines.map(Lines).or(Err(
        "it takes destinations, such as 239.1.1.1:26477,239.1.1.2:26477",
    ))
}

impl Args {
    fn options(&self) -> Result<Options> {
        let feeds: Vec<_> = self.lines.iter().map(|lines| lines.0.clone()).collect();
        let all = feeds.concat();
        if let Some(at) = (0..all.len()).find(|at| all[..*at].contains(&all[*at])) {
            return Err(Failure::usage(format!(
                "--lines names {} twice; a line belongs to one feed",
                all[at]
            )));
        }
        Pattern::any_of(&self.patterns)?;
        if let (Some(Bound::Time(from)), Some(Bound::Time(to))) = (self.from, self.to)
            && to < from
        {
            return Err(Failure::usage("--to comes before --from"));
        }
        let symbols = self.symbols.as_deref().map(Symbols::load).transpose();
        Ok(Options {
            feeds,
            selection: Selection {
                from: self.from,
                to: self.to,
                patterns: self.patterns.clone(),
            },
            ignores_checksums: self.ignore_checksums,
            symbols: symbols
                .map_err(|cause| source_failure("--symbols", &cause))?
                .unwrap_or_default(),
        })
    }
}

pub fn run(args: Args) -> Outcome {
    let options = args.options()?;
    let source = ReplayFile::open(&args.file)?;
    if args.passes != 1 && source.len().is_none() {
        return Err(Failure::usage(format!(
            "--loop needs a file, since {} can be read only once",
            source.name
        )));
    }
    let session = args.subscribers.open(&args.common, &args.address)?;
    let file = source.pass(&session)?;
    match file.has_streams() {
        true => replay::<Streams>(&args, &options, &session, &source, file),
        false => replay::<OwnStream>(&args, &options, &session, &source, file),
    }
}

fn replay<'a, C: Outbound>(
    args: &Args,
    options: &Options,
    session: &'a Session,
    source: &'a ReplayFile,
    file: Pass<'a>,
) -> Outcome {
    let mut publisher = FeedPublisher::<C>::open(session)?;
    if !args.patterns.is_empty() {
        (publisher.outbound).declare_pattern(&Pattern::any_of(&args.patterns)?);
    }
    let progress = Progress::new(
        source
            .len()
            .filter(|_| args.passes > 0)
            .map(|len| len.saturating_mul(args.passes)),
    );
    let timeline = args
        .speed
        .is_finite()
        .then(|| Timeline::new(args.speed, args.max_idle));
    let mut player = Player::new(
        publisher,
        source,
        progress,
        args.subscribers.wait_for,
        timeline,
    );

    let mut counts = Counts::default();
    let played = play(
        &mut player,
        source,
        file,
        (options, args.passes),
        &mut counts,
    );
    let time = player
        .started
        .map_or(Duration::ZERO, |started| started.elapsed());
    let ended = player.publisher.end(played);
    let mut done = Done::with_lost(player.publisher.lost);
    if player.started.is_some() {
        let (summary, lateness) = (player.publisher.summary(time, &counts), player.lateness());
        notice!("replayed {summary}{lateness}");
        done = report_dropped(done, &counts);
    }
    match ended {
        Err(Failure::Stopped) if args.passes == 0 => Ok(done),
        ended => ended.map(|()| done),
    }
}

/// Plays `file`, which is the source's first pass, and then the others.
fn play<'a>(
    player: &mut Player<'a, impl Outbound>,
    source: &'a ReplayFile,
    mut file: Pass<'a>,
    (options, passes): (&Options, u64),
    counts: &mut Counts,
) -> Result<()> {
    for pass in 1.. {
        player.publisher.outbound.begin_pass(pass == passes);
        let outcome = file.read(options, player, counts);
        stop::check()?;
        outcome.map_err(|error| player.publisher.explain(&source.name, &source.place(error)))?;
        if pass == passes || player.publisher.sent.messages == 0 {
            break;
        }
        player.timeline.iter_mut().for_each(Timeline::splice);
        file = source.pass(player.publisher.session)?;
    }
    // Those who wait for a file with no messages still get its end.
    player
        .start()
        .map_err(|stop| player.publisher.explain(&source.name, &stop.into()))
}
