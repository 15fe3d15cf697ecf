// The words for enums, amounts and times.

import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";

/** An enum's value in lower case. Later releases may send values that this one lacks. */
export function word(names: Record<number, string>, value: number) {
  return names[value]?.toLowerCase().replaceAll("_", " ") ?? "unknown";
}

// Intl takes tens of milliseconds to start.
export const digits = (number: number | bigint) => `${number}`.replace(/\B(?=(\d{3})+$)/g, ",");

export function count(number: number | bigint, noun: string) {
  return `${digits(number)} ${noun}${Number(number) === 1 ? "" : "s"}`;
}

export function dollars(amount: number) {
  if (amount > 0 && amount < 0.0001) return "<$0.0001";
  return `$${amount.toFixed(amount === 0 || amount >= 0.1 ? 2 : 4)}`;
}

export function cost(amount: number | undefined, isEstimate: boolean) {
  return amount === undefined ? "cost unknown" : dollars(amount) + (isEstimate ? " estimated" : "");
}

export function duration(ms: number) {
  const seconds = Math.floor(ms / 1000);
  if (seconds < 60) return `${(Math.max(ms, 0) / 1000).toFixed(1)}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m ${seconds % 60}s`;
  return `${Math.floor(seconds / 3600)}h ${Math.floor(seconds / 60) % 60}m`;
}

export function ago(time: Timestamp | undefined) {
  if (!time) return "never";
  const minutes = Math.floor((Date.now() - timestampMs(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes}m ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)}h ago` : `${Math.floor(minutes / 1440)}d ago`;
}

/** Joins the facts that are there. */
export const facts = (...all: (string | false | undefined)[]) => all.filter(Boolean).join(" · ");
