//! Values that are narrower than keys, and the heads past 256 channels that only the forward pass must take.

use heedful::DType;
use itertools::iproduct;

use super::probes::every_key_dominant;
use super::{dtypes, with_every_option};
use crate::rig::{Case, Keys, Placement, Role, Sequences, Verdict};
use crate::subjects::Subject;

tests!("wide":
    narrow_values, narrow_values_in_pages, widest_heads, wide_prefill, latent_cache, latent_cache_split, latent_shares,
    odd_widths;
    full: wide_sequences, latent_teams, latent_handover, latent_options, latent_prefill, latent_odd_widths, every_width,
    with_options
);

fn narrow_values(subject: &dyn Subject) -> Verdict {
    for (dtype, (q_len, kv_len)) in iproduct!(dtypes(subject), [(140, 270), (1, 600)]) {
        Case::new(dtype, q_len, kv_len).widths(192, 128).heads(1, 2, 1).causal().call().sampled().run(subject)?;
    }
    Ok(())
}

fn narrow_values_in_pages(subject: &dyn Subject) -> Verdict {
    for (keys, list) in iproduct!([Keys::Paged(16), Keys::Packed], [[(70, 150), (1, 33)], [(1, 300), (1, 33)]]) {
        Case::new(DType::BF16, 0, 0).widths(192, 128).causal().sequences(Sequences::new(keys, &list)).run(subject)?;
    }
    Ok(())
}

fn widest_heads(subject: &dyn Subject) -> Verdict {
    for ((head_dim, (q_len, kv_len)), dtype) in
        iproduct!([512, 576], [(70, 150), (2, 300)]).zip(dtypes(subject).cycle())
    {
        Case::new(dtype, q_len, kv_len).widths(head_dim, 512).heads(1, 2, 1).causal().call().sampled().run(subject)?;
    }
    Ok(())
}

/// Several tiles of heads that are packed, under a window, with rows that see no key; and then varlen.
fn wide_prefill(subject: &dyn Subject) -> Verdict {
    let case = Case::new(DType::BF16, 101, 90).widths(512, 512).groups(1, 3).causal();
    case.with(|options| options.window(70, None)).call().sampled().run(subject)?;
    case.sequences(Sequences::new(Keys::Packed, &[(40, 70), (9, 9)]).packed()).call().sampled().run(subject).map(drop)
}

fn wide_sequences(subject: &dyn Subject) -> Verdict {
    let lists: [&[_]; 2] = [&[(133, 200), (0, 5), (1, 70), (40, 0), (65, 65)], &[(1, 700), (1, 9)]];
    let layouts = [Keys::Packed, Keys::Cached, Keys::Paged(16), Keys::Paged(3)];
    let widths = [(512, 512), (576, 512), (328, 264)].into_iter().cycle();
    for ((keys, list), (head_dim, v_head_dim)) in iproduct!(layouts, lists).zip(widths) {
        let case = Case::new(DType::BF16, 0, 0).widths(head_dim, v_head_dim).groups(2, 2).causal().sinks(1.0);
        case.sequences(Sequences::new(keys, list).packed()).call().sampled().run(subject)?;
    }
    Ok(())
}

/// Multi-head latent attention: one KV head, whose values are the first channels of its keys.
fn latent(group: usize) -> Case {
    Case::new(DType::BF16, 0, 0).widths(576, 512).groups(1, group).place(&[Role::V], Placement::InKeys).causal()
}

fn latent_cache(subject: &dyn Subject) -> Verdict {
    let shapes = [(Keys::Paged(64), 128, 1), (Keys::Paged(16), 16, 2), (Keys::Paged(1), 16, 1), (Keys::Cached, 5, 20)];
    for (keys, group, queries) in shapes {
        latent(group).sequences(Sequences::new(keys, &[(queries, 131), (queries, 20)])).run(subject)?;
    }
    latent(16).lengths(1, 130).run(subject).map(drop)
}

fn latent_cache_split(subject: &dyn Subject) -> Verdict {
    let case = Case { threads: 7, ..latent(16) }.sequences(Sequences::new(Keys::Paged(64), &[(1, 1500)]));
    case.run(subject)?;
    every_key_dominant(case.place(&[Role::V], Placement::Dense), 1).run(subject).map(drop)
}

/// Sequences of very different lengths, so that CTAs cut some and take others whole.
fn uneven(subject: &dyn Subject, shapes: &[(Keys, usize, usize, usize)]) -> Verdict {
    for &(keys, group, queries, head_dim) in shapes {
        let lengths = Sequences::new(keys, &[(queries, 70), (queries, 600), (queries, 0), (1, 3)]);
        let case = Case { threads: 9, ..latent(group) }.widths(head_dim, 512).sinks(1.0);
        case.sequences(lengths).call().sampled().run(subject)?;
    }
    Ok(())
}

fn latent_shares(subject: &dyn Subject) -> Verdict {
    uneven(subject, &[(Keys::Paged(64), 2, 2, 576), (Keys::Paged(3), 3, 1, 512)])
}

/// With more tiles than CTAs, those that are cut are handed over, beside one that is too long for that.
fn latent_handover(subject: &dyn Subject) -> Verdict {
    for (keys, group, queries, threads) in
        [(Keys::Paged(64), 40, 1, 5), (Keys::Paged(3), 128, 1, 10), (Keys::Cached, 64, 2, 10)]
    {
        let lengths = [330, 200, 900, 1, 260, 390, 0, 300].map(|keys| (queries, keys));
        let case = Case { threads, ..latent(group) }.sinks(1.0).sequences(Sequences::new(keys, &lengths));
        case.call().sampled().run(subject)?;
    }
    Ok(())
}

/// The heads and the draft tokens make teams of one to four CTAs, and the rows are few, some or many.
fn latent_teams(subject: &dyn Subject) -> Verdict {
    let paged = [(Keys::Paged(16), 96, 1, 512), (Keys::Paged(64), 128, 3, 576), (Keys::Paged(64), 128, 2, 576)];
    uneven(subject, &paged)?;
    uneven(subject, &[(Keys::Cached, 20, 5, 576), (Keys::Packed, 16, 3, 512)])
}

fn latent_options(subject: &dyn Subject) -> Verdict {
    let long = Case { threads: 5, ..latent(8) }.sequences(Sequences::new(Keys::Paged(16), &[(2, 1100), (2, 40)]));
    long.with(|options| options.window(700, None).scale(-0.05)).run(subject)?;
    long.with(|options| options.deterministic(true)).run(subject)?;
    latent(8).lengths(2, 0).sinks(1.0).run(subject)?;
    Case { dtype: dtypes(subject).nth(1).unwrap_or(DType::BF16), ..long }.groups(2, 4).run(subject).map(drop)
}

fn latent_prefill(subject: &dyn Subject) -> Verdict {
    latent(3).widths(512, 512).lengths(150, 150).call().sampled().run(subject)?;
    let mixed = Sequences::new(Keys::Paged(64), &[(1, 800), (40, 90), (2, 30)]).packed();
    Case { threads: 8, ..latent(8) }.sequences(mixed).call().sampled().run(subject).map(drop)
}

fn latent_odd_widths(subject: &dyn Subject) -> Verdict {
    let shapes =
        [(Keys::Cached, 575, 511), (Keys::Paged(1), 520, 504), (Keys::Cached, 257, 257), (Keys::Paged(1), 320, 64)];
    for (keys, head_dim, v_head_dim) in shapes {
        latent(8).widths(head_dim, v_head_dim).sequences(Sequences::new(keys, &[(1, 650)])).run(subject)?;
    }
    Ok(())
}

fn odd_widths(subject: &dyn Subject) -> Verdict {
    for (head_dim, v_head_dim) in [(575, 511), (520, 504), (257, 257), (320, 64), (64, 264)] {
        Case::new(DType::BF16, 70, 40).widths(head_dim, v_head_dim).run(subject)?;
    }
    Ok(())
}

fn every_width(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    let widths = (257..=limits.head_dim).filter(|width| width % 8 == 0 || matches!(width % 32, 1 | 31));
    for ((width, dtype), q_len) in iproduct!(widths.zip(dtypes(subject).cycle()), [1, 70]) {
        Case::new(dtype, q_len, 70).widths(width, width.min(limits.v_head_dim)).run(subject)?;
    }
    Ok(())
}

fn with_options(subject: &dyn Subject) -> Verdict {
    for (dtype, (head_dim, v_head_dim), queries) in
        iproduct!(dtypes(subject), [(192, 128), (256, 256), (512, 512), (576, 512)], [1, 70])
    {
        let case = with_every_option(Case::new(dtype, queries, 150).widths(head_dim, v_head_dim).groups(1, 2));
        case.run(subject)?;
        case.sequences(Sequences::new(Keys::Paged(16), &[(queries, 150), (queries, 9)])).run(subject)?;
    }
    Ok(())
}
